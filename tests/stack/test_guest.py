"""What a sandbox is like from the inside. The Firecracker tier runs some of these too."""

import socket
import time

import pytest

from skerry_guest import wiring


def test_the_base_template_has_its_tools(sandbox):
    result = sandbox.run(
        "set -e; node -p '6 * 7'; git --version; curl --version | head -1; python -V;"
        "command -v npm pip; test -s /etc/ssl/certs/ca-certificates.crt"
    )
    assert result.exit_code == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == [
        *("42", "git", "curl", "Python", "/usr/bin/npm", "/usr/bin/pip")
    ]


def test_user_can_sudo_without_a_password_or_a_warning(sandbox):
    result = sandbox.run("sudo id -u", user="user")
    assert (result.stdout, result.stderr) == ("0\n", "")


def test_root_is_real_with_cgroups_and_modules(sandbox):
    # A process in a chroot may not make a user namespace, and `ip` needs a module loaded on demand.
    result = sandbox.run(
        "unshare --user true && ip link add type dummy && modprobe overlay"
        " && stat -fc %T /sys/fs/cgroup"
    )
    assert result.stdout == "cgroup2fs\n", result.stderr


def test_a_create_is_a_restore_with_an_identity_of_its_own(stack, sandbox):
    line = (
        "hostname; head -c16 /dev/urandom | md5sum; cut -d' ' -f22 /proc/1/stat; dmesg | head -90"
    )
    with stack.client.create() as other:
        before = time.time()
        clock = float(other.run("echo $EPOCHREALTIME").stdout)
        assert before - 1 < clock < time.time() + 1
        ours, theirs = (
            sandbox.run(line).stdout.split("\n", 2),
            other.run(line).stdout.split("\n", 2),
        )
    assert (ours[0], theirs[0]) == (sandbox.id, other.id)
    assert ours[1] != theirs[1]
    # Two boots never give the same timestamps.
    assert ours[2] == theirs[2] != ""


@pytest.mark.long
def test_sizes_can_be_chosen(stack):
    with stack.client.create(vcpus=2, memory_mib=384, disk_mib=2000) as sandbox:
        line = "nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=size / | tail -1"
        vcpus, memory_mib, disk_mib = map(int, sandbox.run(line).stdout.split())
    assert vcpus == 2
    assert 300 < memory_mib <= 384
    assert 1850 < disk_mib <= 2000


def test_with_no_policy_there_is_no_way_out_and_trying_fails_at_once(stack, sandbox):
    """A timeout would end in another message than a refusal does."""
    with socket.create_server(("0.0.0.0", 0)) as server:
        gateway, port = wiring.TRAFFIC.host_address, server.getsockname()[1]
        for host in (gateway, wiring.CONTROL.host_address):
            line = f"exec 3<>/dev/tcp/{host}/{port}; echo >&3; read -r <&3"
            assert "Connection reset" in sandbox.run(line, timeout=60).stderr
        udp = sandbox.run(f"exec 3<>/dev/udp/{gateway}/443; echo >&3; read -r <&3", timeout=60)
        assert "Connection refused" in udp.stderr
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert sandbox.run("ls /sys/class/net | grep -v dummy").stdout.split() == ["eth0", "lo"]


def test_a_user_cannot_become_root_through_the_agent(sandbox):
    probe = f"""
import socket
from json import dumps
header = dumps(dict(call="run", process="prc-x", offset=0, keep_stdin_open=False,
                    command=dict(shell="touch /root/reached"))).encode()
with socket.socket(socket.AF_VSOCK) as agent:
    try:
        agent.connect((1, {wiring.AGENT_PORT}))
        agent.sendall(len(header).to_bytes(4) + bytes(4) + header)
        print(agent.recv(100) or "refused")
    except ConnectionError:
        print("refused")
"""
    assert sandbox.run("modprobe vsock_loopback").exit_code == 0
    result = sandbox.run(["python3", "-c", probe], user="user")
    assert result.stdout == "refused\n", result.stderr
    assert sandbox.run("test -e /root/reached").exit_code == 1
