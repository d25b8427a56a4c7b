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
from dataclasses import dataclass, field

from skerry.errors import SkerryError
from skerry.internal.v1 import controller_pb2 as pb
from skerry_common import ids
from skerry_common.tasks import in_background, wait_for_event
from skerry_services.vm.demand import Demand, Wish, share_out
from skerry_services.vm.launcher import Launcher, Slot
from skerry_services.vm.manifests import Manifest, Manifests, Phase

MAX_POOLS = 16
# What the default template and shape has with no demand at all.
STANDING_SLOTS = 2
# A create's first command comes right after it, and should have the processors too.
_AFTER_START_SECONDS = 0.3
_REVIEW_SECONDS = 5
_AFTER_FAILURE_SECONDS = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bounds:
    memory_mib: int
    warm_slots: int
    spares_per_pool: int
    # A slot is begun only while fewer machines than this are starting, for any reason.
    starts_at_once: int


@dataclass
class _Pool:
    kind: pb.SlotKind
    standing_slots: int = 0
    demand: Demand = field(default_factory=Demand)
    rests_until: float = 0

    def wish(self, now: float) -> Wish:
        slots = max(self.standing_slots, self.demand.largest_burst(now))
        return Wish(slots, self.kind.shape.memory_mib)


# A pool's key, and whether the slots that are meant are warm or spare.
_Shelf = tuple[bytes, bool]


class Slots:
    def __init__(
        self, manifests: Manifests, launcher: Launcher, bounds: Bounds, default: pb.SlotKind
    ) -> None:
        self.on_news: Callable[[pb.JoinRequest], object] = lambda news: None
        # Set when a slot's machine is left to be removed.
        self.on_discard: Callable[[], object] = lambda: None
        self._manifests = manifests
        self._launcher = launcher
        self._bounds = bounds
        # The most recently used last.
        self._pools = {_key(default): _Pool(default, STANDING_SLOTS)}
        # Oldest first, which is the order in which they are offered.
        self._ready: dict[str, Slot] = {}
        self._making: dict[str, _Shelf] = {}
        self._starts = 0
        self._changed = asyncio.Event()

    def __contains__(self, id: str) -> bool:
        return id in self._ready or id in self._making

    def reports(self) -> list[pb.Slot]:
        return [slot.report for slot in self._ready.values()]

    @contextmanager
    def starting(self, command: pb.StartSandbox) -> Iterator[Slot | None]:
        """Holds back refills, and yields the sandbox's slot if it has one."""
        slot = self._withdraw(command.sandbox_id)
        self._starts += 1
        self._changed.set()
        try:
            yield slot if slot and slot.report.kind == command.kind else None
            if command.HasField("kind"):
                self._pool_for(command.kind).demand.note(time.monotonic())
        finally:
            asyncio.get_running_loop().call_later(_AFTER_START_SECONDS, self._end_start)

    def discard(self, id: str) -> None:
        if self._withdraw(id):
            self.on_discard()
            self._changed.set()

    def note_free_memory(self) -> None:
        self._changed.set()

    def close_pools(self, snapshot_ids: Collection[str], heir: pb.SlotKind | None = None) -> None:
        """The heir's pool takes over the demand of the busiest of them."""
        old = [key for key, pool in self._pools.items() if pool.kind.snapshot_id in snapshot_ids]
        demands, now = [self._pools.pop(key).demand for key in old], time.monotonic()
        if heir and demands:
            pool = self._pool_for(heir)
            pool.demand = max(pool.demand, *demands, key=lambda each: each.largest_burst(now))
        self._changed.set()

    async def keep_filled(self) -> None:
        while True:
            self._changed.clear()
            self._review(time.monotonic())
            await wait_for_event(self._changed, _REVIEW_SECONDS)

    def _review(self, now: float) -> None:
        lacking = self._targets(now)
        for id, slot in list(self._ready.items()):
            shelf = _key(slot.report.kind), slot.report.is_warm
            lacking[shelf] -= 1
            if lacking[shelf] < 0:
                self.discard(id)
        lacking.subtract(self._making.values())
        stock = Counter((_key(each.kind), each.is_warm) for each in self.reports())
        # Warm slots come before spares, and then the emptiest shelf is first.
        for shelf in sorted((+lacking).elements(), key=lambda each: (not each[1], stock[each])):
            has_turn = self._starts + len(self._making) < self._bounds.starts_at_once
            if has_turn and (pool := self._pools[shelf[0]]).rests_until <= now:
                id = ids.new(ids.SANDBOX_PREFIX)
                self._making[id] = shelf
                in_background(self._make(pool, pb.Slot(id=id, kind=pool.kind, is_warm=shelf[1])))

    def _targets(self, now: float) -> Counter[_Shelf]:
        """A slot counts at its full size, and only in memory that no sandbox has."""
        wishes = {key: pool.wish(now) for key, pool in reversed(self._pools.items())}
        running = self._manifests.in_phase(Phase.STARTING, Phase.REBOOTING, Phase.RUNNING)
        free_mib = self._bounds.memory_mib - sum(each.memory_mib for each in running)
        warm = share_out(wishes, free_mib, self._bounds.warm_slots)
        spares = {
            key: min(wish.slots, self._bounds.spares_per_pool) for key, wish in wishes.items()
        }
        return Counter(
            {(key, True): count for key, count in warm.items()}
            | {(key, False): count for key, count in spares.items()}
        )

    async def _make(self, pool: _Pool, report: pb.Slot) -> None:
        try:
            self._manifests.put(Manifest(report.id, 0, 0, Phase.SLOT))
            self._ready[report.id] = await self._launcher.make_slot(report)
            self.on_news(pb.JoinRequest(slot_ready=report))
        except (SkerryError, OSError) as error:
            _log.warning("slot %s could not be made: %s", report.id, error)
            pool.rests_until = time.monotonic() + _AFTER_FAILURE_SECONDS
            self.on_discard()
        finally:
            del self._making[report.id]
            self._changed.set()

    def _withdraw(self, id: str) -> Slot | None:
        if slot := self._ready.pop(id, None):
            self.on_news(pb.JoinRequest(slot_gone=id))
        return slot

    def _pool_for(self, kind: pb.SlotKind) -> _Pool:
        pool = self._pools.pop(_key(kind), _Pool(kind))
        self._pools[_key(kind)] = pool
        if len(self._pools) > MAX_POOLS:
            del self._pools[next(k for k, each in self._pools.items() if not each.standing_slots)]
        return pool

    def _end_start(self) -> None:
        self._starts -= 1
        self._changed.set()


def _key(kind: pb.SlotKind) -> bytes:
    return kind.SerializeToString(deterministic=True)
