"""What the benchmarks share: a stack of their own, and a line that says where they ran."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from skerry_common import settings as settings_file
from skerry_common.settings import Settings


def skerry(*arguments: str) -> float:
    """Returns the seconds that the command took."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "skerry.cli", *arguments], check=True, stdout=2)
    return time.perf_counter() - started


@contextmanager
def own_stack() -> Iterator[Settings]:
    """It listens on loopback, shares only the cache with any other, and is removed afterwards."""
    cache = settings_file.load().cache
    with tempfile.TemporaryDirectory(dir=cache.parent if cache.exists() else "/var/tmp") as home:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            listen = f"127.0.0.1:{probe.getsockname()[1]}"
        for name in ("URL", "API_KEY", "CONFIG", "DATABASE_URL", "CONTROLLER_LISTEN"):
            os.environ.pop(f"SKERRY_{name}", None)
        os.environ.update(SKERRY_HOME=home, SKERRY_CACHE_DIR=str(cache), SKERRY_API_LISTEN=listen)
        try:
            skerry("up", "--detach")
            yield Settings()
        finally:
            skerry("down", "--force")


def hardware() -> str:
    cpus = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(cpus)} x {cpus[0]}"
