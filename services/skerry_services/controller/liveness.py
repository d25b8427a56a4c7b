"""When a node's lease ends, and when the node counts as lost. It does no I/O.

A lease is counted from when the node sent its heartbeat, and silence from when that arrived, so
the lease has always ended first, whatever the two clocks say. Both go by the last time at which
this controller is known to have led. A leader that was replaced unawares therefore grants nothing
that outlasts its successor's wait, and declares nothing lost.
"""

from collections.abc import Iterable

LEASE_SECONDS = 20
LOST_SECONDS = 25
# It has missed two heartbeats, so new sandboxes go elsewhere if they can.
_DOUBTFUL_SECONDS = 10
# If every node fell silent, it was most likely this side that was cut off. The first to return is
# not given the others' sandboxes before they have had this long to follow.
_REGATHERING_SECONDS = 10


class Liveness:
    def __init__(self) -> None:
        self._heard: dict[str, float] = {}
        self._gathered_time = 0.0

    def expect(self, names: Iterable[str], now: float) -> None:
        """A new leader gives every node the whole wait, so an outage of its own loses none."""
        for name in names:
            self.hear(name, now)

    def hear(self, name: str, now: float) -> None:
        if not self._heard:
            self._gathered_time = now + _REGATHERING_SECONDS
        self._heard[name] = now

    def forget(self, name: str) -> None:
        self._heard.pop(name, None)

    def is_silent(self, name: str, led_time: float) -> bool:
        return led_time - self._heard.get(name, led_time) >= LOST_SECONDS

    def silent(self, led_time: float) -> list[str]:
        return [name for name in self._heard if self.is_silent(name, led_time)]

    def doubtful(self, led_time: float) -> set[str]:
        return {name for name, time in self._heard.items() if led_time - time >= _DOUBTFUL_SECONDS}

    def may_restore(self, now: float) -> bool:
        return bool(self._heard) and now >= self._gathered_time


def lease_end(sent_time: float, now: float, led_time: float) -> float:
    """`sent_time`, and what is returned, are by the node's clock."""
    return sent_time + LEASE_SECONDS - (now - led_time)
