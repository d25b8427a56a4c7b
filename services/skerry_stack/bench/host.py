"""The machine that is being measured."""

import os
import re
from pathlib import Path

from skerry.errors import ResourceExhaustedError

# A restored guest that has run one command has touched only a part of its memory.
_VM_MIB = 160
_STACKS_MIB = 1536


def hardware() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} x {models[0]}, {_memory_mib('MemTotal') / 1024:.0f} GiB"


def check_memory(measure: str, vms: int) -> None:
    needed_mib, available_mib = _STACKS_MIB + vms * _VM_MIB, _memory_mib("MemAvailable")
    if available_mib < needed_mib:
        raise ResourceExhaustedError(
            f"measuring {measure} needs {needed_mib} MiB of memory for {vms} VMs, and "
            f"{available_mib} is available; free some, or choose other measures with --only"
        )


def _memory_mib(field: str) -> int:
    return int(Path("/proc/meminfo").read_text().partition(f"{field}:")[2].split()[0]) >> 10
