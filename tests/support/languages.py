"""The examples in other languages, built before the world is sealed, and cached."""

import shutil
from contextlib import suppress
from pathlib import Path

from tests.support.assets import ROOT, builder

EXAMPLES = ROOT / "examples"
_GRPCURL = "grpcurl=1.9.3"


class MissingProgram(Exception):
    pass


def prepare(fixtures):
    for build in (go_example, node_modules, grpcurl):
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
    def build(folder):
        _need("micromamba", "Debian has no grpcurl, so put either grpcurl or micromamba on PATH")
        builder.progress.step("Installing grpcurl")
        root = folder / "mamba"
        builder.run(
            *("micromamba", "create", "--yes", "--root-prefix", root, "--name", "tools"),
            *("--channel", "conda-forge", "--no-deps", _GRPCURL),
        )
        shutil.copy(root / "envs/tools/bin/grpcurl", folder)
        shutil.rmtree(root)

    return Path(shutil.which("grpcurl") or builder.cached("grpcurl", [_GRPCURL], build) / "grpcurl")


def _need(program, advice):
    if not shutil.which(program):
        raise MissingProgram(f"{program} is not installed; {advice}")
