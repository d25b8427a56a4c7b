"""Which warm pools a node has, and what each should hold."""

from collections import Counter
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field

from skerry.internal.v1.controller_pb2 import RenewSlotsRequest, Slot, SlotKind
from skerry_services.vm.demand import Demand, Wish, share_out

MAX_POOLS = 16
# What the default template and shape has with no demand at all.
STANDING_SLOTS = 2
_FIRST_REST_SECONDS = 2
_LONGEST_REST_SECONDS = 120

# A pool's key, and whether the slots that are meant are warm or spare.
Shelf = tuple[bytes, bool]


def shelf_of(slot: Slot) -> Shelf:
    return _key(slot.kind), slot.is_warm


@dataclass
class Pool:
    kind: SlotKind
    standing_slots: int = 0
    demand: Demand = field(default_factory=Demand)
    last_used: float = 0
    # Until a create has succeeded, the node may not have its snapshot.
    is_open: bool = False
    rests_until: float = 0
    rest_seconds: float = _FIRST_REST_SECONDS

    def wish(self, now: float) -> Wish:
        slots = max(self.standing_slots, self.demand.largest_burst(now))
        return Wish(slots if self.is_open else 0, self.kind.shape.memory_mib)

    def note_made(self) -> None:
        self.rest_seconds = _FIRST_REST_SECONDS

    def note_failure(self, now: float) -> None:
        self.rests_until = now + self.rest_seconds
        self.rest_seconds = min(self.rest_seconds * 2, _LONGEST_REST_SECONDS)


class Pools:
    def __init__(self, default: SlotKind, warm_slots: int, spares_per_pool: int) -> None:
        self._warm_slots = warm_slots
        self._spares_per_pool = spares_per_pool
        # Their order never changes, or a slot that only one can have would be remade at each turn.
        self._by_key = {_key(default): Pool(default, STANDING_SLOTS, is_open=True)}

    def __getitem__(self, shelf: Shelf) -> Pool:
        return self._by_key[shelf[0]]

    def note_create(self, kind: SlotKind, now: float) -> Pool:
        pool = self._use(kind, now)
        pool.demand.note(now)
        return pool

    def renew(self, change: RenewSlotsRequest, now: float) -> None:
        for old in [p for p in self._by_key.values() if p.kind.snapshot_id in change.replaced]:
            kind = deepcopy(change.kind)
            kind.disk_mib = max(kind.disk_mib, old.kind.disk_mib)
            heir = self._use(kind, now)
            heir.is_open = True
            if old.demand.largest_burst(now) > heir.demand.largest_burst(now):
                heir.demand = deepcopy(old.demand)
        self.close([id for id, is_still_tagged in change.replaced.items() if not is_still_tagged])

    def close(self, snapshot_ids: Collection[str]) -> None:
        pools = self._by_key.items()
        self._by_key = {key: p for key, p in pools if p.kind.snapshot_id not in snapshot_ids}

    def targets(self, free_memory_mib: int, now: float) -> Counter[Shelf]:
        wishes = {key: pool.wish(now) for key, pool in self._by_key.items()}
        warm = share_out(wishes, free_memory_mib, self._warm_slots)
        return Counter(
            {(key, True): count for key, count in warm.items()}
            | {(key, False): min(wish.slots, self._spares_per_pool) for key, wish in wishes.items()}
        )

    def _use(self, kind: SlotKind, now: float) -> Pool:
        if _key(kind) not in self._by_key and len(self._by_key) == MAX_POOLS:
            stalest = min(self._by_key.values(), key=lambda p: (p.standing_slots, p.last_used))
            del self._by_key[_key(stalest.kind)]
        pool = self._by_key.setdefault(_key(kind), Pool(kind))
        pool.last_used = now
        return pool


def _key(kind: SlotKind) -> bytes:
    return kind.SerializeToString(deterministic=True)
