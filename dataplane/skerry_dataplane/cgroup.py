"""Limits on a VMM process, under cgroup v2 or v1.

The cgroup is also how a machine's process is found again, and the only way it is ever chosen for
killing: a pid in a file could belong to anything by now.
"""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_delay, wait_exponential

from skerry.errors import FailedPreconditionError
from skerry_common import ids, linux

_ROOT = Path("/sys/fs/cgroup")
_CONTROLLERS = ("memory", "cpu", "pids")
_PERIOD_MICROSECONDS = 100_000
_MAX_THREADS = 256
# By whether it is cgroup v2: the file that weighs a cgroup against its siblings, and the default.
_WEIGHTS = {True: ("cpu.weight", 100), False: ("cpu.shares", 1024)}
_PF_KTHREAD = 0x200000


class Cgroup:
    def __init__(self, stack_name: str, machine_id: str) -> None:
        self._is_v2 = _is_v2()
        self._folders = [parent / ids.checked(machine_id) for parent in _parents(stack_name)]

    @property
    def entrances(self) -> list[Path]:
        """A single-threaded process joins by writing 0 to each.

        On v1, `tasks` spares the wait for an RCU grace period that `cgroup.procs` costs.
        """
        if self._is_v2:
            return [folder / "cgroup.procs" for folder in self._folders]
        exits = filter(Path.exists, ways_out(Path("/proc/self/cgroup").read_text()))
        return [*(folder / "tasks" for folder in self._folders), *exits]

    def create(self, cpus: int, memory_mib: int) -> None:
        for folder in self._folders:
            folder.mkdir()
        quota, memory_bytes = cpus * _PERIOD_MICROSECONDS, memory_mib << 20
        if self._is_v2:
            limits = {"memory.max": str(memory_bytes), "cpu.max": f"{quota} {_PERIOD_MICROSECONDS}"}
        else:
            limits = {"memory.limit_in_bytes": str(memory_bytes), "cpu.cfs_quota_us": str(quota)}
        for name, value in {**limits, "pids.max": str(_MAX_THREADS)}.items():
            self._write(name, value)

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """In the block, it has a twentieth of another machine's claim to the processors."""
        name, weight = _WEIGHTS[self._is_v2]
        self._write(name, str(weight // 20))
        yield
        # A machine that has failed in the block has no cgroup any more.
        self._write(name, str(weight))

    def pids(self) -> list[int]:
        """Leaves out the kernel thread that KVM puts beside a VMM before Linux 6.13."""
        try:
            members = (self._folders[0] / "cgroup.procs").read_text().split()
        except FileNotFoundError:
            return []
        return [int(pid) for pid in members if is_user_process(int(pid))]

    def ran_out_of_memory(self) -> bool:
        events = self._folders[0] / ("memory.events" if self._is_v2 else "memory.oom_control")
        with suppress(OSError):
            return dict(map(str.split, events.read_text().splitlines()))["oom_kill"] != "0"
        return False

    @retry(
        retry=retry_if_exception(lambda error: getattr(error, "errno", None) == errno.EBUSY),
        wait=wait_exponential(multiplier=0.002, max=0.1),
        stop=stop_after_delay(60),
        reraise=True,
    )
    def destroy(self) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for folder in self._folders:
            with suppress(FileNotFoundError):
                folder.rmdir()

    def _write(self, name: str, value: str) -> None:
        index = 0 if self._is_v2 else _CONTROLLERS.index(name.partition(".")[0])
        (self._folders[index] / name).write_text(value)


def ways_out(memberships: str) -> list[Path]:
    """The roots of v1's other hierarchies, where a process with these memberships is below them.

    A container's runtime, or systemd, finds what to kill at a stop by one of those.
    """
    roots = []
    for line in memberships.splitlines():
        _, names, path = line.split(":", 2)
        if path != "/" and not set(_CONTROLLERS) & set(names.split(",")):
            entrance = f"{names.removeprefix('name=')}/tasks" if names else "unified/cgroup.procs"
            roots.append(_ROOT / entrance)
    return roots


def is_user_process(pid: int) -> bool:
    try:
        flags = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return not int(flags) & _PF_KTHREAD


def prepare(stack_name: str) -> None:
    """Makes the stack's own cgroup, outside that of any service, so that VMs outlive them all."""
    check_controllers()
    for parent in _parents(stack_name):
        parent.mkdir(exist_ok=True)
    if _is_v2():
        for folder in (_ROOT, _ROOT / stack_name):
            control = folder / "cgroup.subtree_control"
            if missing := set(_CONTROLLERS) - set(control.read_text().split()):
                control.write_text(" ".join(f"+{name}" for name in missing))


def machine_ids(stack_name: str) -> set[str]:
    return {folder.name for parent in _parents(stack_name) for folder in parent.glob("*/")}


def remove_all(stack_name: str) -> None:
    _mount_if_hidden()
    for machine_id in machine_ids(stack_name):
        Cgroup(stack_name, machine_id).destroy()
    for parent in _parents(stack_name):
        with suppress(FileNotFoundError):
            parent.rmdir()


def check_controllers() -> None:
    _mount_if_hidden()
    if _is_v2():
        present = set((_ROOT / "cgroup.controllers").read_text().split())
    else:
        present = {name for name in _CONTROLLERS if (_ROOT / name / "tasks").exists()}
    if missing := sorted(set(_CONTROLLERS) - present):
        raise FailedPreconditionError(
            f"{_ROOT} lacks the controllers {', '.join(missing)}; mount cgroup v2 there with them",
            "MISSING_PREREQUISITE",
        )


def _is_v2() -> bool:
    return (_ROOT / "cgroup.controllers").exists()


def _parents(stack_name: str) -> list[Path]:
    return [_ROOT / stack_name] if _is_v2() else [_ROOT / c / stack_name for c in _CONTROLLERS]


def _mount_if_hidden() -> None:
    """`ip netns exec` gives its command a private, fresh /sys, with no cgroups under it.

    They are mounted there again with the machine's own options: different ones would change
    cgroup v2's behaviour for everyone.
    """
    if not _ROOT.is_dir() or any(_ROOT.iterdir()):
        return
    for line in Path("/proc/1/mountinfo").read_text().splitlines():
        target, (kind, _, options) = Path(line.split()[4]), line.partition(" - ")[2].split(" ")[:3]
        if target == _ROOT and kind == "cgroup2":
            linux.mount(kind, target, kind, options=options)
        elif kind == "cgroup" and (names := set(_CONTROLLERS) & set(options.split(","))):
            if not os.path.ismount(_ROOT):
                linux.mount("tmpfs", _ROOT, "tmpfs", options="mode=755")
            for name in names:
                (_ROOT / name).mkdir()
                linux.mount(kind, _ROOT / name, kind, options=options)
