"""The sealed world: a network namespace with no route beyond, which the test process moves into."""

import os
import random
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from skerry_common import linux

# Below those that the kernel gives out, which anyone could take while a service is down. The order
# differs between worlds, as some servers name a file in /tmp after their port.
_PORTS = iter(random.SystemRandom().sample(range(20_000, 30_000), 10_000))


def seal():
    # Only the calling thread moves, so a second one would be a way out.
    assert len(list(Path("/proc/self/task").iterdir())) == 1, "a thread began before sealing"
    linux.unshare(linux.CLONE_NEWNET)
    ip("link", "set", "lo", "up")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


def free_address(host="127.0.0.1"):
    """No port is given twice, as the server that it is meant for may not have bound it yet."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server((host, port)):
            return f"{host}:{port}"
    raise AssertionError(f"no port can be bound at {host}")
