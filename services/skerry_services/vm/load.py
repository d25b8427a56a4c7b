"""What the node tells the controller of its processors, its disk and its snapshots."""

import asyncio
import os
from collections.abc import Callable, Collection
from pathlib import Path

from tenacity import retry, retry_if_exception_type, wait_fixed

from skerry.errors import SkerryError
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1 import volume_pb2
from skerry_common.calling import naming_failures
from skerry_common.workers import Workers

_SAMPLE_SECONDS = 2
# Of the latest sample, in the average. One create's burst should not turn the next one away.
_SMOOTHING = 0.3
# Smaller changes wait for a larger one, so that a steady node says nothing.
_CPU_STEP_PERCENT = 10
_DISK_STEP_SHARE = 0.1


class Load:
    def __init__(self, pool: volume_pb2.Pool, on_lost: Callable[[Collection[str]], object]) -> None:
        self._on_lost = on_lost
        self._send: Callable[[pb.JoinRequest], object] = lambda news: None
        self._cpu_percent = 0.0
        self._pool = pool
        self._told = pb.Load()

    def report_to(self, send: Callable[[pb.JoinRequest], object]) -> pb.Load:
        """Returns the whole of it, for a hello. Changes go to `send` from then on."""
        self._send, self._told = send, self._report(self._pool.snapshot_ids, ())
        return self._told

    async def watch(self, workers: Workers) -> None:
        await asyncio.gather(self._watch_pool(workers), self._watch_processors())

    def note_cpu(self, percent: float) -> None:
        self._cpu_percent += _SMOOTHING * (percent - self._cpu_percent)
        self._tell(self._report((), ()))

    def note_pool(self, pool: volume_pb2.Pool) -> None:
        before, now, self._pool = set(self._pool.snapshot_ids), set(pool.snapshot_ids), pool
        if lost := before - now:
            self._on_lost(lost)
        self._tell(self._report(now - before, lost))

    def _report(self, gained: Collection[str], lost: Collection[str]) -> pb.Load:
        return pb.Load(
            cpu_percent=round(self._cpu_percent),
            free_disk_mib=self._pool.free_mib,
            disk_pressure=self._pool.pressure,
            snapshots_gained=gained,
            snapshots_lost=lost,
        )

    def _tell(self, now: pb.Load) -> None:
        told = self._told
        if (
            now.snapshots_gained
            or now.snapshots_lost
            or now.disk_pressure != told.disk_pressure
            or abs(now.cpu_percent - told.cpu_percent) >= _CPU_STEP_PERCENT
            or abs(now.free_disk_mib - told.free_disk_mib) > _DISK_STEP_SHARE * told.free_disk_mib
        ):
            self._told = now
            self._send(pb.JoinRequest(load=now))

    @retry(retry=retry_if_exception_type(SkerryError), wait=wait_fixed(0.5))
    async def _watch_pool(self, workers: Workers) -> None:
        with naming_failures("the node's volume service"):
            async for pool in workers.volume.WatchPool(volume_pb2.WatchPoolRequest()):
                self.note_pool(pool)

    async def _watch_processors(self) -> None:
        def read() -> tuple[int, int]:
            return ticks(Path("/proc/stat").read_text(), os.sched_getaffinity(0))

        busy, total = read()
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            (busy_before, total_before), (busy, total) = (busy, total), read()
            if total > total_before:
                self.note_cpu(100 * (busy - busy_before) / (total - total_before))


def ticks(proc_stat: str, processors: Collection[int]) -> tuple[int, int]:
    """Those that were busy, and all. Time that a hypervisor stole counts as busy."""
    busy = total = 0
    for name, *counts in map(str.split, proc_stat.splitlines()):
        if name[:3] == "cpu" and name[3:].isdigit() and int(name[3:]) in processors:
            # The columns after these count guests' time again.
            spent = list(map(int, counts[:8]))
            idle, waiting_for_disks = spent[3:5]
            busy, total = busy + sum(spent) - idle - waiting_for_disks, total + sum(spent)
    return busy, total
