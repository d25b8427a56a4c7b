"""A node's copies of stored snapshots are a cache, which gives way when the disk runs low."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from skerry.errors import SkerryError
from skerry_services.volume import uses
from skerry_services.volume.pool import Pool

# A snapshot that was fetched or made this lately is between two steps of some operation.
GRACE_SECONDS = 60
_INTERVAL_SECONDS = 2
# It frees a little more than it must, so that the node is not low again with the next write.
_MARGIN = 1.25

_log = logging.getLogger(__name__)


class Eviction:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._pins: Counter[str] = Counter()

    @contextmanager
    def using(self, *snapshot_ids: str) -> Iterator[None]:
        """None of them is evicted in the block, or for a while after it."""
        self._pins.update(snapshot_ids)
        try:
            yield
        finally:
            self._pins -= Counter(snapshot_ids)
            for id in snapshot_ids:
                self._pool.mark_used(id)

    async def keep_room(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            try:
                await self.make_room()
            except (SkerryError, OSError) as error:
                _log.warning("snapshots could not be evicted: %s", error)

    async def make_room(self) -> None:
        pool = self._pool
        if pool.free_mib >= pool.low_mib:
            return
        for id, used in await asyncio.to_thread(self._unused):
            if pool.free_mib >= _MARGIN * pool.low_mib:
                return
            # Nothing is awaited from this check to the rename, so no use can begin between them.
            if id in self._pins or pool.last_use(id) != used:
                continue
            with pool.scratch() as doomed:
                pool.layout.snapshot(id).rename(doomed)
                await asyncio.to_thread(pool.remove_now, doomed)
            _log.info("evicted snapshot %s, which leaves %d MiB of disk free", id, pool.free_mib)

    def _unused(self) -> list[tuple[str, float]]:
        """With the time of its last use, and in that order."""
        pool, latest = self._pool, time.time() - GRACE_SECONDS
        needed = uses.of_all(pool.layout)
        times = ((id, pool.last_use(id)) for id in pool.users_snapshots() if id not in needed)
        old = [(id, used) for id, used in times if used is not None and used < latest]
        return sorted(old, key=lambda each: each[1])
