"""A Docker host of the tests' own: Debian's engine, with its own root and its own processes.

Nothing is installed on the machine, and the engine never sees the machine's network namespace.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.assets import CACHE, ROOT, builder
from tests.support.waiting import eventually

_PACKAGES = ("docker.io", "docker-cli", "docker-compose", "docker-buildx", "mount")
# Not the usual name, so that an engine of the machine's can never be taken for this one.
_SOCKET = "/run/tests-docker.sock"
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "DOCKER_HOST": f"unix://{_SOCKET}"}
# Process 1 stays a shell, which reaps the VMMs that containers leave behind.
_BOOT = """
set -e
cd "$SCRATCH"
mount -t overlay -o "lowerdir=$SYSTEM,upperdir=upper,workdir=work" overlay root
cd root
mkdir -p var/lib/docker checkout cache old
mount --bind "$IMAGES" var/lib/docker
mount --bind ../srv srv
mount --bind -o ro "$CHECKOUT" checkout
mount --bind -o ro "$CACHE" cache
mount --rbind /dev dev
mount -t proc proc proc
mount -t sysfs sysfs sys
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount -t tmpfs tmpfs run
echo "nameserver $RESOLVER" >etc/resolv.conf
pivot_root . old
cd /
umount --lazy /old
mount --make-rshared /
dockerd --host "$DOCKER_HOST" --cgroup-parent "/$CGROUP" &
trap 'kill $!; wait' TERM
wait
"""


class DockerHost:
    def __init__(self, pid, scratch):
        self.pid = pid
        # Its `/srv`, which is no overlay.
        self.srv = scratch / "srv"

    def path(self, path):
        return Path(f"/proc/{self.pid}/root{path}")

    def attempt(self, *argv, cwd="/", env=None, **options):
        enter = ("nsenter", f"--target={self.pid}", "--mount", "--pid", "--net")
        return subprocess.run(
            [*enter, "env", f"--chdir={cwd}", *argv],
            env=_ENVIRONMENT | (env or {}),
            capture_output=True,
            text=True,
            **({} if {"input", "stdin"} & set(options) else {"stdin": subprocess.DEVNULL}),
            **options,
        )

    def run(self, *argv, **options):
        result = self.attempt(*argv, **options)
        assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
        return result.stdout

    def import_image(self, root, name, *changes):
        if self.attempt("docker", "image", "inspect", name).returncode:
            with subprocess.Popen(["tar", "-cC", root, "."], stdout=subprocess.PIPE) as tar:
                options = [f"--change={change}" for change in changes]
                self.run("docker", "import", *options, "-", name, stdin=tar.stdout)


@contextmanager
def open_docker_host(*, downloads=False):
    """It joins the sealed world or, to build images, reaches out through a user-mode network."""
    system = builder.cached(
        "docker", _PACKAGES, lambda folder: builder.bootstrap(folder / "root", "apt", _PACKAGES)
    )
    with ExitStack() as held:
        # Two engines cannot share the folder of images.
        fcntl.flock(held.enter_context((CACHE / "docker-images.lock").open("w")), fcntl.LOCK_EX)
        scratch = Path(tempfile.mkdtemp(prefix="skerry-docker-"))
        held.callback(shutil.rmtree, scratch)
        held.callback(remove_cgroups, scratch.name)
        for folder in (*(scratch / name for name in ("upper", "work", "root", "srv")), _images()):
            folder.mkdir(exist_ok=True)
        variables = {
            "SCRATCH": scratch,
            "SYSTEM": system / "root",
            "IMAGES": _images(),
            "CHECKOUT": ROOT,
            "CACHE": CACHE,
            "CGROUP": scratch.name,
            "RESOLVER": "10.0.2.3" if downloads else "127.0.0.1",
        }
        apart = ("--mount", "--pid", "--fork", "--kill-child", *(["--net"] if downloads else []))
        log = held.enter_context((CACHE / "docker.log").open("w"))
        boot = subprocess.Popen(
            ["unshare", *apart, "bash", "-c", _BOOT],
            env=_ENVIRONMENT | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        held.callback(_wait_or_kill, boot)
        children = Path(f"/proc/{boot.pid}/task/{boot.pid}/children")
        host = DockerHost(int(eventually(children.read_text)), scratch)
        held.callback(_terminate, host.pid)
        eventually(lambda: boot.poll() is not None or host.path(_SOCKET).exists())
        assert boot.poll() is None, f"the engine did not start; see {log.name}"
        if downloads:
            slirp = ("slirp4netns", "--configure", "--disable-host-loopback", "--mtu=65520")
            network = held.enter_context(
                subprocess.Popen([*slirp, str(host.pid), "tap0"], stdout=log, stderr=log)
            )
            held.callback(network.terminate)
            eventually(lambda: "tap0" in Path(f"/proc/{host.pid}/net/route").read_text())
        host.run("docker", "info")
        yield host


def _images():
    return CACHE / "docker-images"


def _terminate(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)


def _wait_or_kill(boot):
    """When the host's first process ends, so do all of its others, and its mounts go."""
    with suppress(subprocess.TimeoutExpired):
        boot.wait(60)
    boot.kill()
    boot.wait()


def remove_cgroups(name):
    root = Path("/sys/fs/cgroup")
    for top in (*root.glob(name), *root.glob(f"*/{name}")):
        for folder, _, _ in os.walk(top, topdown=False):
            Path(folder).rmdir()
