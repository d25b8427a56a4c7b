"""One cgroup per command, which no descendant leaves by forking or by starting a session."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ROOT = "/sys/fs/cgroup/skerry"


class Cgroups:
    def __init__(self) -> None:
        Path(_ROOT, "agent").mkdir(parents=True)
        self._home = os.open(f"{_ROOT}/agent/cgroup.procs", os.O_WRONLY)
        os.write(self._home, b"0")
        self._lingering: set[str] = set()

    @contextmanager
    def entered(self, name: str) -> Iterator[None]:
        """Moves the agent into a new cgroup, so that a child is born there.

        A child that moved itself would need Python code between fork and exec, and so a full
        fork where this allows vfork.
        """
        Path(_ROOT, name).mkdir(exist_ok=True)
        _write(f"{_ROOT}/{name}/cgroup.procs", b"0")
        try:
            yield
        finally:
            os.write(self._home, b"0")

    def kill(self, name: str) -> None:
        with suppress(FileNotFoundError):
            _write(f"{_ROOT}/{name}/cgroup.kill", b"1")

    def release(self, name: str) -> None:
        """Removes the cgroup now, or at a later release if background children still live in it."""
        self._lingering.add(name)
        for candidate in list(self._lingering):
            with suppress(OSError):
                with suppress(FileNotFoundError):
                    Path(_ROOT, candidate).rmdir()
                self._lingering.remove(candidate)


def _write(path: str, value: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)
