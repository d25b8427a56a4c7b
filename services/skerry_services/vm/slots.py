"""Warm pools: machines made ahead of their sandboxes, under the ids that those will have.

The controller is told of each slot and offers its id to a create, so a claim renames nothing. A
slot leaves its pool once, by a claim or for good. None outlives this process: `Sandboxes.repair`
removes whatever has a slot's manifest and is not held here.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from skerry.errors import SkerryError
from skerry.internal.v1 import controller_pb2 as pb
from skerry_common import ids
from skerry_common.tasks import in_background, wait_for_event
from skerry_services.vm.launcher import Launcher, Slot
from skerry_services.vm.manifests import Manifest, Manifests, Phase
from skerry_services.vm.pools import Pool, Pools, Shelf, shelf_of

# A create's first command comes right after it, and should have the processors too.
_AFTER_START_SECONDS = 0.3
_REVIEW_SECONDS = 2

_log = logging.getLogger(__name__)


class Slots:
    """A slot is begun only while fewer than `starts_at_once` machines are starting."""

    def __init__(
        self,
        manifests: Manifests,
        launcher: Launcher,
        pools: Pools,
        *,
        memory_mib: int,
        starts_at_once: int,
    ) -> None:
        self.on_news: Callable[[pb.JoinRequest], object] = lambda news: None
        # Called when a slot's machine is left to be removed.
        self.on_discard: Callable[[], object] = lambda: None
        self._manifests = manifests
        self._launcher = launcher
        self._pools = pools
        self._memory_mib = memory_mib
        self._starts_at_once = starts_at_once
        # Oldest first, which is the order in which they are offered.
        self._ready: dict[str, Slot] = {}
        self._making: dict[str, Shelf] = {}
        self._starts = 0
        self._changed = asyncio.Event()

    def __contains__(self, id: str) -> bool:
        return id in self._ready or id in self._making

    def reports(self) -> list[pb.Slot]:
        return [slot.report for slot in self._ready.values()]

    @contextmanager
    def starting(self, command: pb.StartSandbox) -> Iterator[Slot | None]:
        """Holds back refills, and yields the sandbox's slot if it has one."""
        slot, pool = self._withdraw(command.sandbox_id), None
        if command.HasField("kind"):
            pool = self._pools.note_create(command.kind, time.monotonic())
        self._starts += 1
        # A claim takes no memory that its slot did not have.
        if not (slot and slot.report.is_warm):
            self._changed.set()
        try:
            yield slot if slot and slot.report.kind == command.kind else None
            if pool:
                pool.is_open = True
        finally:
            asyncio.get_running_loop().call_later(_AFTER_START_SECONDS, self._end_start)

    def discard(self, id: str) -> None:
        if self._withdraw(id):
            self.on_discard()
            self._changed.set()

    def note_free_memory(self) -> None:
        self._changed.set()

    def renew(self, change: pb.RenewSlotsRequest) -> None:
        self._pools.renew(change, time.monotonic())
        self._changed.set()

    def close_pools(self, snapshot_ids: Collection[str]) -> None:
        self._pools.close(snapshot_ids)
        self._changed.set()

    async def keep_filled(self) -> None:
        while True:
            self._changed.clear()
            self._review(time.monotonic())
            await wait_for_event(self._changed, _REVIEW_SECONDS)

    def _review(self, now: float) -> None:
        """A slot counts at its full size, and only in memory that no sandbox has."""
        running = self._manifests.in_phase(Phase.STARTING, Phase.REBOOTING, Phase.RUNNING)
        free_mib = self._memory_mib - sum(each.memory_mib for each in running)
        targets, stock = self._pools.targets(free_mib, now), Counter[Shelf]()
        for report in self.reports():
            stock[shelf := shelf_of(report)] += 1
            if stock[shelf] > targets[shelf]:
                self.discard(report.id)
        stock.update(self._making.values())
        while self._starts + len(self._making) < self._starts_at_once:
            short = [each for each in targets - stock if self._pools[each].rests_until <= now]
            if not short:
                return
            # Warm slots come before spares, and then the emptiest shelf is first.
            shelf = min(short, key=lambda each: (not each[1], stock[each]))
            id, pool = ids.new(ids.SANDBOX_PREFIX), self._pools[shelf]
            stock[shelf] += 1
            self._making[id] = shelf
            in_background(self._make(pool, pb.Slot(id=id, kind=pool.kind, is_warm=shelf[1])))

    async def _make(self, pool: Pool, report: pb.Slot) -> None:
        try:
            self._manifests.put(Manifest(report.id, 0, 0, Phase.SLOT))
            self._ready[report.id] = await self._launcher.make_slot(report)
            self.on_news(pb.JoinRequest(slot_ready=report))
            pool.note_made()
        except (SkerryError, OSError) as error:
            _log.warning("slot %s could not be made: %s", report.id, error)
            pool.note_failure(time.monotonic())
            self.on_discard()
        finally:
            del self._making[report.id]
            self._changed.set()

    def _withdraw(self, id: str) -> Slot | None:
        if slot := self._ready.pop(id, None):
            self.on_news(pb.JoinRequest(slot_gone=id))
        return slot

    def _end_start(self) -> None:
        self._starts -= 1
        self._changed.set()
