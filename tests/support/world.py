"""The sealed world: a network namespace with no route beyond, which the test process moves into."""

import os
import socket
import subprocess
from pathlib import Path

from skerry_common import linux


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
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"
