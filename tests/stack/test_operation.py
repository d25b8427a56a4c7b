"""up, down, doctor and installs, as an operator meets them."""

import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from skerry import errors
from skerry_stack import topology
from tests.support import assets, world
from tests.support.counter import Counter
from tests.support.database import given_database
from tests.support.stack import SKERRY, Stack
from tests.support.waiting import eventually

pytestmark = pytest.mark.long


@pytest.fixture
def installed():
    return assets.INSTALLS


def test_down_leaves_nothing_and_up_brings_the_records_back(new_stack):
    stack = new_stack(node_memory_mib=1024)
    assert "qemu (emulated" in stack.skerry("up", "--detach").stderr.decode()
    first, second = stack.client.create(name="first"), stack.client.create()
    with pytest.raises(errors.ResourceExhaustedError, match="delete a sandbox"):
        stack.client.create()
    second.delete()
    stack.client.create().delete()
    assert "already running" in stack.skerry("up", "--detach").stderr.decode()
    assert len(stack.kernel_traces()) > 12

    # A supervisor that is killed takes its services along. The VMs go on, and are adopted.
    first.run("echo kept >/dev/shm/file")
    os.kill(stack.status()["pid"], signal.SIGKILL)
    eventually(lambda: list(stack.processes()) == [stack.vmm_pid(first.id)])
    stack.ok("up", "--detach")
    assert first.run("cat /dev/shm/file").stdout == "kept\n"

    stack.ok("down", "--force")
    assert stack.kernel_traces() == []
    assert "skerry up" in stack.complaint("status")
    snapshots_built = stack.layout.logs.joinpath("template.log").read_text().count("built")

    with stack.spawn("up") as foreground:
        assert b"Skerry is up" in next(line for line in foreground.stderr if b"==>" not in line)
        assert stack.layout.logs.joinpath("template.log").read_text().count("built") == 1
        assert (snapshots_built, first.refresh().state) == (1, "failed")
        assert "skerry down" in first.info.failure
        assert stack.layout.disk(first.id).exists()
        first.delete()
        assert stack.sandbox_traces() == set()
        counter = Counter.start(stack.client.create(name="last"))
        foreground.send_signal(signal.SIGINT)
        assert foreground.wait() == 0
    assert any(stack.home.glob("objects/*/snp-*.manifest.json"))
    assert stack.kernel_traces() == []

    # A copy of the home, without its pool, is a backup.
    copy = new_stack("copy")
    copy.home.mkdir()
    kept = [path for path in stack.home.iterdir() if not path.name.startswith("pool")]
    subprocess.run(["cp", "--archive", *kept, copy.home], check=True)
    copy.ok("up", "--detach")
    counter.step(copy.client.get("last"))


def test_down_cleans_up_after_a_supervisor_that_was_killed(new_stack):
    stack = new_stack()
    stack.ok("up", "--detach")
    stack.client.create()
    os.kill(stack.status()["pid"], signal.SIGKILL)
    eventually(lambda: len(stack.processes()) == 1)
    assert "a sandbox would be lost" in stack.complaint("down")
    stack.ok("down", "--force")
    assert stack.kernel_traces() == []


def test_a_second_stack_shares_the_machine_from_another_namespace(stack, sandbox, new_stack):
    """It uses the same port, and a database that it was given."""
    namespace = f"skerry-test-{os.getpid()}"
    world.ip("netns", "add", namespace)
    try:
        world.ip("-n", namespace, "link", "set", "lo", "up")
        with given_database() as url:
            command = ("ip", "netns", "exec", namespace, SKERRY)
            other = new_stack(command=command, api_listen=stack.address, database_url=url)
            other.ok("up", "--detach")
            id = other.ok("create").strip()
            assert other.ok("exec", id, "hostname").strip() == id
            assert other.ok("ls", "-q").split() == [id]
            assert "postgres" not in [each["name"] for each in other.status()["services"]]
            other.ok("down", "--force")
        assert other.kernel_traces() == []
        other.command = [SKERRY]
    finally:
        world.ip("netns", "delete", namespace)
    assert sandbox.run("hostname").stdout.strip() == sandbox.id


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(installed, origin):
    """The client is the account that called sudo, and needs no set-up."""
    account, stranger = pwd.getpwnam("nobody"), pwd.getpwnam("daemon")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        venv = shutil.copytree(installed / origin, folder / "venv", symlinks=True)
        subprocess.run(["chmod", "-R", "o+rX", venv], check=True)
        stack = Stack(folder / "home", command=(venv / "bin/python", venv / "bin/skerry"))
        stack.env["SUDO_UID"] = str(account.pw_uid)
        with stack.running():
            answer = stack.ok("run", "--", "python3", "-c", "print(6*7)", user=account.pw_uid)
            assert answer == "42\n"
            assert "running" in stack.ok("status", user=account.pw_uid)
            assert "sudo" in stack.complaint("down", user=account.pw_uid)
            assert "no API key" in stack.complaint("ls", user=stranger.pw_uid)


def test_doctor_proves_the_vmm_beside_a_running_stack(stack, sandbox):
    before = stack.kernel_traces()
    checks = {check["name"]: check for check in stack.json("doctor")}
    assert all(checks[name]["ok"] for name in ("database", "boot", "snapshot", "restore"))
    assert "not a security boundary" in checks["vmm"]["detail"]
    assert not stack.layout.doctor.home.exists()
    assert [t for t in stack.kernel_traces() if t not in before and "postgres" not in str(t)] == []


def test_a_vmm_that_cannot_boot_fails_doctor_and_up(new_stack, tmp_path):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as programs:
        Path(programs).chmod(0o755)
        broken = Path(programs, "qemu-system-x86_64")
        broken.write_text('#!/bin/sh\n[ "$1" = --version ] || { echo no such machine; exit 1; }\n')
        broken.chmod(0o755)
        stack, env = new_stack(), {"PATH": f"{programs}:{os.environ['PATH']}"}
        doctor = stack.skerry("doctor", "--json", env=env)
        failed = json.loads(doctor.stdout)[-1]
        assert (doctor.returncode, failed["name"], failed["ok"]) == (1, "boot", False)
        assert "no such machine" in failed["detail"]
        assert "no such machine" in stack.complaint("up", "--detach", env=env)
    assert stack.kernel_traces() == []


def test_a_taken_port_a_missing_program_and_a_bad_setting_are_named(new_stack, tmp_path):
    stack = new_stack()
    host, port = stack.address.split(":")
    with socket.create_server((host, int(port)), reuse_port=True):
        line = stack.complaint("up", "--detach")
    assert stack.address in line
    assert "SKERRY_API_LISTEN" in line
    assert re.search(
        "apt-get install .*qemu-system-x86", stack.complaint("up", env={"PATH": str(tmp_path)})
    )
    assert "SKERRY_VMM cannot be 'kvm'" in stack.complaint("up", env={"SKERRY_VMM": "kvm"})
    nowhere = {"SKERRY_DATABASE_URL": f"postgresql://me:hunter2@{world.free_address()}/db"}
    line = stack.complaint("up", "--detach", env=nowhere)
    assert "PostgreSQL is not answering" in line
    assert "hunter2" not in line
    with given_database() as url:
        for wrong in (f"{url}&no_such_option=1", url.replace("me@", "you@"), "mysql://me:hunter2@"):
            line = stack.complaint("up", env={"SKERRY_DATABASE_URL": wrong})
            assert ("database_url does not work" in line, "hunter2" in line) == (True, False)
    (tmp_path / "logs").mkdir()
    assert "not Skerry's" in stack.complaint("up", env={"SKERRY_HOME": str(tmp_path)})
    assert stack.kernel_traces() == []


def test_a_mirror_that_is_down_fails_setup_and_leaves_no_half_built_guest(new_stack, tmp_path):
    mirror = f"http://me:hunter2@{world.free_address()}/debian"
    stack = new_stack(cache_dir=tmp_path / "cache", debian_mirror=mirror)
    result = stack.skerry("setup")
    line = result.stderr.decode().splitlines()[-1]
    assert (result.returncode, "debian_mirror" in line, "hunter2" in line) == (1, True, False)
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == []


def test_listeners_are_on_loopback(stack):
    listening = subprocess.run(["ss", "-Htln"], capture_output=True, text=True).stdout
    hosts = {line.split()[3].rpartition(":")[0] for line in listening.splitlines()}
    assert hosts
    assert hosts <= {"127.0.0.1", "[::ffff:127.0.0.1]"}


def test_each_service_can_call_only_those_that_it_needs(stack):
    roles = (topology.POSTGRES, *topology.CONTROL, *topology.NODE)
    sockets = [path for path in stack.layout.runtime.glob("*/*") if path.is_socket()]
    reachable = {}
    for role in roles:
        status = Path(f"/proc/{stack.service(role.name)['pid']}/status").read_text()
        fields = dict(line.split(":", 1) for line in status.splitlines())
        if uid := int(fields["Uid"].split()[1]):
            identity = {
                "user": uid,
                "group": uid,
                "extra_groups": [int(gid) for gid in fields["Groups"].split()],
            }
            line = "for path; do if test -w $path; then basename $(dirname $path); fi; done"
            probe = subprocess.run(
                ["sh", "-c", line, "sh", *sockets], check=True, capture_output=True, **identity
            )
            reachable[role.name] = set(probe.stdout.decode().split()) - set(role.serves)
    assert reachable == {
        "postgres": set(),
        "api": {"postgres", "controller", "credential", "guests"},
        "credential": {"postgres"},
        "e2b": set(),
        "gateway": {"leases"},
        "controller": {"postgres"},
        "template": {"volume", "network", "dataplane", "gateway"},
        "vm": {"volume", "network", "dataplane", "gateway", "template", "nodes"},
    }
