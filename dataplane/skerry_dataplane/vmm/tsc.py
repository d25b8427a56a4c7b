"""The rate of this machine's time-stamp counter, which an emulated guest reads directly.

A guest that calibrates it under emulation hangs in some boots on a busy host, so it is told. Linux
shows the rate only in the boot log, and /proc/cpuinfo has the core's varying clock instead.
"""

import ctypes
import mmap
import time
from functools import cache

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_COUNTER = bytes.fromhex("0f31 48c1e220 4809d0 c3")
_INTERVAL_SECONDS = 0.2


@cache
def measure_khz() -> int:
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(_READ_COUNTER)
    counter = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

    def reading() -> tuple[int, int]:
        """Takes the sample that was disturbed the least."""
        samples = [(time.monotonic_ns(), counter(), time.monotonic_ns()) for _ in range(200)]
        before_ns, ticks, after_ns = min(samples, key=lambda sample: sample[2] - sample[0])
        return (before_ns + after_ns) // 2, ticks

    first_ns, first_ticks = reading()
    time.sleep(_INTERVAL_SECONDS)
    last_ns, last_ticks = reading()
    return round((last_ticks - first_ticks) * 1_000_000 / (last_ns - first_ns))
