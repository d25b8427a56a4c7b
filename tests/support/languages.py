"""Clients that run as programs of their own, built before the world is sealed, and cached."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.assets import ROOT, UV, builder

EXAMPLES = ROOT / "examples"
_GRPCURL = "grpcurl=1.9.3"
_SEAWEEDFS = "seaweedfs=4.18"
# The newest of E2B's SDKs for Python is in the tests' own environment.
_E2B_BASELINE = ("e2b==2.21.1", "e2b-code-interpreter==2.6.2")
_E2B_NPM = ("e2b@2.62.1",)
# With an older Node, npm would choose an older SDK.
_NODE = "nodejs=22"
_JAEGER = "jaeger-all-in-one=1.31.0"
_PROMETHEUS = ("prometheus", "promtool")
_EGRESS_TOOLS = ("mitmproxy=12.2.1", "nginx=1.31.1", "wrk=4.2.0")
_DEPLOY_TOOLS = (
    *("docker-compose=5.5.1", "kubernetes-helm=4.2.0", "etcd=3.4.16"),
    *("kubernetes-server=1.34.3", "kubernetes-client=1.34.3"),
)


class MissingProgram(Exception):
    pass


def prepare(fixtures):
    clients = (go_example, node_modules, grpcurl, e2b_baseline, e2b_npm)
    for build in (*clients, seaweedfs, jaeger, prometheus, deploy_tools, egress_tools):
        if build.__name__ in fixtures:
            # It is raised again in the test that needs it, and the others can run.
            with suppress(MissingProgram):
                build()


def go_example():
    def build(folder):
        _need("go", "run the tests with sudo scripts/test, which installs it")
        builder.progress.step("Building the Go example")
        env = {"GOCACHE": str(builder.cache / "go-build")}
        builder.run(EXAMPLES / "go/build", folder / "example", env=env)

    sources = [*EXAMPLES.glob("go/*"), *ROOT.glob("protos/skerry/v1/*.proto")]
    return builder.cached("go", sorted(sources), build) / "example"


def node_modules():
    manifests = [EXAMPLES / "node" / name for name in ("package.json", "package-lock.json")]

    def build(folder):
        _need("npm", "run the tests with sudo scripts/test, which installs it")
        builder.progress.step("Installing the Node example's packages")
        for manifest in manifests:
            shutil.copy(manifest, folder)
        builder.run("npm", "ci", "--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund")

    return builder.cached("node", manifests, build) / "node_modules"


def grpcurl():
    return Path(shutil.which("grpcurl") or _program_from_conda("grpcurl", _GRPCURL, "grpcurl"))


def seaweedfs():
    return _program_from_conda("SeaweedFS", _SEAWEEDFS, "weed")


def e2b_baseline():
    """Returns a folder for PYTHONPATH."""

    def build(folder):
        builder.progress.step("Installing E2B's baseline SDK")
        options = ("--python", sys.executable, "--target", folder, "--compile-bytecode")
        builder.run(*UV, "pip", "install", *options, *_E2B_BASELINE)

    return builder.cached("e2b-baseline", [sys.version, *_E2B_BASELINE], build)


def e2b_npm():
    """Returns Node, and a folder that has the SDK in its `node_modules`."""

    def build(folder):
        _need("micromamba", "Debian's Node is too old for E2B's SDK, so put micromamba on PATH")
        builder.progress.step("Installing E2B's SDK for Node")
        programs = _conda(folder / "mamba", _NODE)
        builder.run(
            *(programs / "npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit"),
            *("--no-fund", *_E2B_NPM),
            env={"PATH": f"{programs}:{os.environ['PATH']}"},
        )
        shutil.rmtree(folder / "mamba/pkgs", ignore_errors=True)

    folder = builder.cached("e2b-npm", [_NODE, *_E2B_NPM], build)
    return folder / "mamba/envs/tools/bin/node", folder


def jaeger():
    return _program_from_conda("Jaeger", _JAEGER, "jaeger-all-in-one")


def prometheus():
    """Returns a folder that has it and promtool. Installed, Debian's would start as a service."""

    def build(folder):
        builder.progress.step("Fetching Prometheus")
        builder.bootstrap(folder / "root", "extract", _PROMETHEUS)
        for program in _PROMETHEUS:
            (folder / "root/usr/bin" / program).rename(folder / program)
        shutil.rmtree(folder / "root")

    return builder.cached("prometheus", _PROMETHEUS, build)


def deploy_tools():
    """Returns the folder of Compose, Helm, kubectl, kube-apiserver and etcd."""

    def build(folder):
        _need("micromamba", "Debian has no kube-apiserver, so put micromamba on PATH")
        builder.progress.step("Installing Compose, Helm and Kubernetes")
        programs = _conda(folder / "mamba", "--no-deps", *_DEPLOY_TOOLS)
        for name in ("docker-compose", "helm", "kubectl", "kube-apiserver", "etcd"):
            shutil.copy(programs / name, folder)
        shutil.rmtree(folder / "mamba")

    return builder.cached("deploy-tools", _DEPLOY_TOOLS, build)


def egress_tools():
    """Returns the folder of mitmdump, nginx and wrk."""

    def build(folder):
        _need("micromamba", "Debian's mitmproxy is too old, so put micromamba on PATH")
        builder.progress.step("Installing mitmproxy, nginx and wrk")
        # They must stay where they were installed, and `folder` is about to be renamed.
        (folder / "bin").symlink_to(_conda(builder.cache / "egress-tools.mamba", *_EGRESS_TOOLS))

    return builder.cached("egress-tools", _EGRESS_TOOLS, build) / "bin"


def _conda(root, *arguments):
    """Returns the folder of its programs."""
    builder.run(
        *("micromamba", "create", "--yes", "--root-prefix", root, "--name", "tools"),
        *("--channel", "conda-forge", *arguments),
    )
    return root / "envs/tools/bin"


def _need(program, advice):
    if not shutil.which(program):
        raise MissingProgram(f"{program} is not installed; {advice}")


def _program_from_conda(title, package, program):
    def build(folder):
        _need("micromamba", f"Debian has no {title}, so put micromamba on PATH")
        builder.progress.step(f"Installing {title}")
        shutil.copy(_conda(folder / "mamba", "--no-deps", package) / program, folder)
        shutil.rmtree(folder / "mamba")

    return builder.cached(title.lower(), [package], build) / program
