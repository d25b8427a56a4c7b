"""How many warm slots each pool should have."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

# Creates within this long of each other are one burst, which a refill cannot keep up with.
BURST_SECONDS = 5
MEMORY_SECONDS = 600
_STEPS_PER_BURST = 5
_STEP_SECONDS = BURST_SECONDS / _STEPS_PER_BURST


class Demand:
    """The creates of one kind."""

    def __init__(self) -> None:
        self._by_step: Counter[int] = Counter()
        # By the step in which it ended. Each is larger than any later one.
        self._bursts: dict[int, int] = {}

    def note(self, now: float) -> None:
        step = int(now / _STEP_SECONDS)
        first = step - _STEPS_PER_BURST
        self._by_step = Counter({s: count for s, count in self._by_step.items() if s >= first})
        self._by_step[step] += 1
        burst = self._by_step.total()
        self._bursts = {s: size for s, size in self._bursts.items() if size > burst} | {step: burst}

    def largest_burst(self, now: float) -> int:
        """Of the recent past."""
        first = (now - MEMORY_SECONDS) / _STEP_SECONDS
        return next((size for step, size in self._bursts.items() if step >= first), 0)


@dataclass(frozen=True)
class Wish:
    slots: int
    memory_mib: int


def share_out(wishes: Mapping[K, Wish], free_memory_mib: int, most_slots: int) -> Counter[K]:
    """The pools take turns, in their order, so a busy one cannot crowd out another's first slot."""
    granted: Counter[K] = Counter()
    for turn in range(min(most_slots, max((wish.slots for wish in wishes.values()), default=0))):
        for pool, wish in wishes.items():
            if turn < wish.slots and wish.memory_mib <= free_memory_mib and most_slots:
                granted[pool] += 1
                free_memory_mib -= wish.memory_mib
                most_slots -= 1
    return granted
