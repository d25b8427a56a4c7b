"""deploy/systemd/skerry.service, with this checkout's command and a home of the test's."""

import os
import shlex
import signal

import pytest

from tests.support.assets import ROOT
from tests.support.manual import Reader, example
from tests.support.stack import SKERRY, Stack
from tests.support.user_systemd import managing
from tests.support.waiting import eventually

UNIT = ROOT / "deploy/systemd/skerry.service"


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path / "home")
    yield stack
    stack.destroy()


@pytest.fixture
def systemctl(stack, tmp_path):
    variables = tmp_path / "variables"
    variables.write_text("".join(f"{name}={value}\n" for name, value in stack.env.items()))
    unit = UNIT.read_text().replace("/usr/local/bin/skerry", str(SKERRY))
    unit = unit.replace("/etc/default/skerry", str(variables))
    reader = Reader(tmp_path, stack.env)
    reader.saves({UNIT.relative_to(ROOT): unit})
    with managing(tmp_path) as command:

        def systemctl(*arguments):
            return reader.runs(f"{command} {shlex.join(arguments)}").strip()

        enabling = example("deploy.md", "systemctl enable").changing("systemctl", command)
        try:
            reader.types(enabling.changing("/etc/systemd/system", tmp_path))
            yield systemctl
        finally:
            systemctl("stop", "skerry")


def test_a_sandbox_outlives_a_restart_of_the_unit_and_a_crash(stack, systemctl):
    sandbox = stack.client.create()
    pid = sandbox.run("setsid sleep 9999 >/dev/null 2>&1 & echo $!").stdout.strip()

    systemctl("restart", "skerry")
    assert sandbox.refresh().state == "suspended"
    assert sandbox.run(f"cat /proc/{pid}/comm").stdout == "sleep\n"

    vmm = stack.vmm_pid(sandbox.id)
    os.kill(stack.status()["pid"], signal.SIGKILL)
    show = ("show", "--value", "--property=NRestarts,SubState", "skerry")
    eventually(lambda: set(systemctl(*show).split()) == {"1", "running"})
    assert sandbox.run(f"cat /proc/{pid}/comm").stdout == "sleep\n"
    assert stack.vmm_pid(sandbox.id) == vmm

    systemctl("stop", "skerry")
    assert systemctl("show", "--value", "--property=Result", "skerry") == "success"
    assert stack.kernel_traces() == []
