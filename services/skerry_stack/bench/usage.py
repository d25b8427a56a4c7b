"""Which processes are a stack's, and the CPU and memory that they use."""

import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from skerry_common.layout import Layout
from skerry_dataplane import cgroup
from skerry_stack import status


def vmm_pids(layout: Layout) -> dict[str, list[int]]:
    """By machine: warm slots and spare VMMs are among them."""
    name = layout.stack_name
    return {id: cgroup.Cgroup(name, id).pids() for id in cgroup.machine_ids(name)}


def all_pids(layout: Layout) -> set[int]:
    return service_pids(layout).union(*vmm_pids(layout).values())


def service_pids(layout: Layout) -> set[int]:
    """The supervisor and all that descends from it but VMMs, so PostgreSQL's processes too."""
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(folder.name))
    running = status.read(layout.home)
    family = [running.pid] if running else []
    for pid in family:
        family.extend(children.pop(pid, ()))
    return set(family).difference(*vmm_pids(layout).values())


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """From each process's CPU clock, since `/proc` counts only in ticks of 10 ms."""
    used = {}
    for pid in pids:
        with suppress(OSError):
            # What clock_getcpuclockid(3) returns. Python does not offer it.
            used[pid] = time.clock_gettime(~pid << 3 | 2)
    return used


def cpu_seconds_between(before: Mapping[int, float], after: Mapping[int, float]) -> float:
    return sum(seconds - before.get(pid, 0) for pid, seconds in after.items())


def memory_mib(pids: Iterable[int], *fields: str) -> float:
    """The sum of those fields of `smaps_rollup`."""
    pattern, total_kib = rf"^(?:{'|'.join(fields)}): +(\d+)", 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            text = Path(f"/proc/{pid}/smaps_rollup").read_text()
            total_kib += sum(map(int, re.findall(pattern, text, re.MULTILINE)))
    return total_kib / 1024
