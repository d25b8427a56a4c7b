"""The commands that install and remove Skerry, from the manual, on a copy of the checkout.

Python's packages come from a copy of the index, and the guest from the tests' cache. apt only says
what it would do, and the folders outside the copy that they write to are a mount namespace's own.
"""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import assets, wheels
from tests.support.manual import Reader, example
from tests.support.stack import Stack

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

_APART = "mount -t tmpfs tmpfs /usr/local/bin && mount -t tmpfs tmpfs /opt && echo ready && cat"


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def enter():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", _APART], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield ("nsenter", f"--target={holder.pid}", "--mount", "env")


@pytest.fixture
def stack(folder, enter):
    stack = Stack(folder / "home")
    stack.command[:0] = enter
    yield stack
    stack.destroy()


@pytest.fixture
def locked_index():
    return wheels.build_locked(assets.builder) / "simple"


@pytest.fixture
def reader(folder, enter, stack, locked_index):
    (folder / "apt.conf").write_text('APT::Get::Simulate "true";')
    checkout = assets.copy_checkout(folder / "checkout")
    variables = {"PIP_INDEX_URL": locked_index.as_uri(), "APT_CONFIG": folder / "apt.conf"}
    within = (*enter, f"--chdir={checkout}", "PATH=/usr/local/bin:/usr/sbin:/usr/bin")
    return Reader(checkout, stack.env | variables, within)


def test_from_a_checkout_until_it_is_gone(reader, stack):
    hello, answer = reader.types(example("README.md", "sudo scripts/quickstart"))
    assert (hello.startswith("Hello from sbx-"), answer) == (True, "42\n")
    assert reader.runs("readlink $(which skerry)") == f"{reader.folder}/.venv/bin/skerry\n"

    # With the guest at hand these fetch nothing, and show that it is safe to repeat.
    for again in reader.types(example("install.md", "SKERRY_DEBIAN_MIRROR")):
        assert again.startswith("Hello from sbx-")

    reader.types(example("README.md", "scripts/uninstall").without("sudo scripts/test"))
    assert reader.runs("ls /usr/local/bin; git status --short --ignored") == ""
    assert not stack.home.exists()
    assert stack.layout.stack_name not in reader.runs("cat /proc/mounts; ls /run")
    (removed,) = reader.types(example("install.md", "apt-get autoremove"))
    assert "Remv qemu-system-x86" in removed


def test_from_a_git_url(reader):
    commands = example("install.md", "apt-get install")
    reader.types(commands.changing("/path/to/checkout", reader.folder))
    assert reader.runs("/opt/skerry/bin/skerry run -- python3 -c 'print(6*7)'") == "42\n"
