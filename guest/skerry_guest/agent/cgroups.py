"""One cgroup per command, which no descendant leaves by forking or by starting a session."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ROOT = "/sys/fs/cgroup/skerry"
_AGENT = f"{_ROOT}-agent"
# For the kernel's threads and the agent's, which a fork bomb would otherwise leave without any.
_RESERVED_PIDS = 256
# A forked shell costs about 200 KiB. A fork bomb must run out of pids before it does of memory,
# because the kernel frees too little with each kill to ever catch up with one.
_MEMORY_BYTES_PER_PID = 320 << 10


class Cgroups:
    def __init__(self) -> None:
        for folder in (_ROOT, _AGENT):
            Path(folder).mkdir()
        self._home = os.open(f"{_AGENT}/cgroup.procs", os.O_WRONLY)
        os.write(self._home, b"0")
        self._lingering: set[str] = set()
        # A kernel that lacks the controller still boots.
        with suppress(OSError):
            limits = (Path("/proc/sys/kernel", name) for name in ("threads-max", "pid_max"))
            pids = min(int(limit.read_bytes()) for limit in limits) - _RESERVED_PIDS
            memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            pids = min(pids, memory_bytes // _MEMORY_BYTES_PER_PID)
            _write(f"{_ROOT}/../cgroup.subtree_control", b"+pids")
            _write(f"{_ROOT}/pids.max", b"%d" % pids)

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


def cpu_microseconds() -> int:
    """What every program but the agent has used."""
    return sum(int((group / "cpu.stat").read_text().split()[1]) for group in _others())


def has_processes() -> bool:
    return any("populated 1" in (group / "cgroup.events").read_text() for group in _others())


def _others() -> list[Path]:
    """A container engine makes cgroups of its own, beside those of the commands."""
    return [
        group for group in Path(_ROOT).parent.iterdir() if group.is_dir() and str(group) != _AGENT
    ]


def _write(path: str, value: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)
