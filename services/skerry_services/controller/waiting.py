"""The placements that are waiting for room."""

import asyncio

from skerry import limits
from skerry_common.tasks import wait_for_event
from skerry_services.controller import placement
from skerry_services.controller.placement import Candidate, Need


class Waiting:
    def __init__(self) -> None:
        # By the node that they are tied to, if any, and then in the order of their coming.
        self._queues: dict[str | None, dict[asyncio.Event, Need]] = {}

    async def for_room(self, need: Need, node: str | None, at_most_seconds: float) -> None:
        event, queue = asyncio.Event(), self._queues.setdefault(node, {})
        queue[event] = need
        try:
            await wait_for_event(event, at_most_seconds)
        finally:
            del queue[event]
            if not queue:
                del self._queues[node]

    def note_more_room(self, node: Candidate) -> None:
        """Wakes no more than the room will do for, or a full fleet would spend itself on them."""
        for event in self._queues.get(node.name, ()):
            event.set()
        free_mib = node.free_memory_mib
        for event, need in self._queues.get(None, {}).items():
            if free_mib < limits.MIN_MEMORY_MIB:
                break
            if (
                need.memory_mib <= free_mib
                and not event.is_set()
                and placement.has_room(need, node)
                and placement.is_able(need, node)
            ):
                event.set()
                free_mib -= need.memory_mib
