"""docker-compose.yml, run as its page says, on a Docker host of the tests' own."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from skerry import Client
from skerry_common.layout import Layout
from skerry_dataplane import cgroup
from tests.support import assets, languages
from tests.support.assets import CACHE, ROOT, builder
from tests.support.docker_host import open_docker_host
from tests.support.waiting import eventually

_BASE = "stand-in/debian"
_STAND_INS = ("postgres", "s3", "jaeger", "prometheus")
_AUTHORITIES = Path("/usr/local/share/ca-certificates")
_CHECKOUT = "/srv/checkout"


def prepare(fixtures):
    """Builds the images. Their layers are kept, so the build can be repeated once sealed."""
    if "composed" not in fixtures:
        return
    assets.firecracker()
    programs = {
        "s3": languages.seaweedfs().parent,
        "jaeger": languages.jaeger().parent,
        "prometheus": languages.prometheus(),
    }
    contexts = [
        f"--build-context={name}-program=/cache/{folder.name}" for name, folder in programs.items()
    ]
    base = builder.cached("container-base", ["ca-certificates"], _build_base)
    builder.progress.step("Building the images")
    with open_docker_host(downloads=True) as host:
        host.import_image(base / "root", _BASE)
        for name in _STAND_INS:
            options = (f"--target={name}", f"--tag=stand-in/{name}", *contexts)
            host.run("docker", "build", *options, "/checkout/tests/compose")
        Composed(host).initialise()
        host.run("docker", "image", "prune", "--force")


def _build_base(folder):
    """It trusts what this machine has been told to, as its downloads go the same way."""
    hooks = (f'mkdir -p "$1"{_AUTHORITIES}', f"sync-in {_AUTHORITIES} {_AUTHORITIES}")
    options = [f"--essential-hook={hook}" for hook in hooks]
    builder.bootstrap(folder / "root", "apt", ["ca-certificates"], *options)


class Composed:
    def __init__(self, host):
        self.host = host
        self.checkout = host.srv / "checkout"
        # Cgroups are the machine's, and are named after the home.
        self.layout = Layout(Path("/srv", host.srv.parent.name))
        self.home = host.srv / self.layout.home.name
        ignored = shutil.ignore_patterns(".git", ".venv", ".*cache", "__pycache__", ".env")
        shutil.copytree(ROOT, self.checkout, ignore=ignored)
        shutil.rmtree(self.checkout / "deploy/compose/secrets", ignore_errors=True)
        variables = {f"{name.upper()}_IMAGE": f"stand-in/{name}" for name in _STAND_INS}
        variables |= {"BASE_IMAGE": _BASE, "NODE_HOME": self.layout.home, "SKERRY_VMM": "qemu"}
        (self.checkout / ".env").write_text(_as_lines(variables).rstrip())
        # Neither Debian nor conda-forge has Grafana.
        override = "services: {grafana: {profiles: [never]}}"
        (self.checkout / "docker-compose.override.yml").write_text(override)

    def shell(self, line):
        return self.host.run("sh", "-c", line, cwd=_CHECKOUT)

    def initialise(self):
        self.host.run("deploy/compose/init", cwd=_CHECKOUT)

    def configure(self, **settings):
        variables = {f"SKERRY_{name.upper()}": value for name, value in settings.items()}
        # That Jaeger is older than its support for OTLP.
        variables["OTEL_TRACES_EXPORTER"] = "none"
        (self.checkout / "deploy/compose/settings.env").write_text(_as_lines(variables))

    def attempt(self, *arguments):
        return self.host.attempt("docker", "compose", *arguments, cwd=_CHECKOUT)

    def run(self, *arguments):
        return self.host.run("docker", "compose", *arguments, cwd=_CHECKOUT)

    def up(self):
        result = self.attempt("up", "--wait", "--wait-timeout=240")
        assert result.returncode == 0, result.stderr[-1000:] + self.run("logs", "--tail=20")

    def inspect(self, service):
        return json.loads(self.host.run("docker", "inspect", f"skerry-{service}-1"))[0]

    def wait_until_healthy(self, service):
        eventually(lambda: self.inspect(service)["State"]["Health"]["Status"] == "healthy", 180)

    def status_of(self, pid):
        lines = self.host.path(f"/proc/{pid}/status").read_text().splitlines()
        return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}

    def secret(self, name):
        return (self.checkout / "deploy/compose/secrets/cluster" / name).read_text().strip()

    @property
    def client(self):
        return Client("http://127.0.0.1:7420", self.secret("api-key"))

    def kernel_traces(self):
        mounts = self.host.path("/proc/1/mountinfo").read_text().splitlines()
        names = (str(self.layout.home), self.layout.stack_name)
        return [
            *(line for line in mounts if any(name in line for name in names)),
            *cgroup.machine_ids(self.layout.stack_name),
        ]


@contextmanager
def open_composed(**settings):
    with open_docker_host() as host:
        composed = Composed(host)
        try:
            composed.initialise()
            composed.configure(**settings)
            # A node would build these, but the sealed world has no copy of Debian to do it from.
            built = assets.installation("qemu")
            (composed.home / "cache").mkdir(parents=True)
            images = (CACHE / built.guest_image, CACHE / built.base_image)
            subprocess.run(["cp", "--archive", *images, composed.home / "cache"], check=True)
            # In case an earlier run was cut short.
            composed.run("down", "--volumes", "--timeout=0")
            composed.up()
            yield composed
        finally:
            (CACHE / "compose.log").write_text(composed.attempt("logs", "--timestamps").stdout)
            composed.attempt("down", "--volumes", "--timeout=0")
            cgroup.remove_all(composed.layout.stack_name)


def _as_lines(variables):
    return "".join(f"{name}={value}\n" for name, value in variables.items())
