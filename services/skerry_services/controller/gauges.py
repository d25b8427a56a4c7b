"""The fleet's gauges. Only the leader reports them, so no sum counts anything twice."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from skerry.errors import UnavailableError
from skerry_common import metrics
from skerry_store import census
from skerry_store.census import Node
from skerry_store.database import Database

_INTERVAL_SECONDS = 5
# By name: the unit, the description and the value.
_OF_A_NODE: dict[str, tuple[str, str, Callable[[Node], int]]] = {
    "connected": ("", "1 while it has a stream to the leader", lambda n: n.is_connected),
    "draining": ("", "1 from a drain until an undrain", lambda n: n.is_draining),
    "lost": ("", "1 once it is given up for lost, until it is back", lambda n: n.is_lost),
    "warm_slots": ("", "Its warm slots", lambda n: n.warm_slots),
    "vcpus.capacity": ("", "Its processors", lambda n: n.vcpus),
    "vcpus.allocated": ("", "The vCPUs of its sandboxes' VMs", lambda n: n.allocated_vcpus),
    "memory.capacity": ("By", "Its memory for sandboxes", lambda n: n.memory_mib << 20),
    "memory.allocated": ("By", "The memory of their VMs", lambda n: n.allocated_memory_mib << 20),
}


class Gauges:
    def __init__(self) -> None:
        self._leads = False
        self.nodes: list[Node] = []
        self.sandboxes: dict[tuple[str, str], int] = {}
        metrics.gauge(
            "skerry.controller.leader",
            "1 in the controller that leads, and 0 in a standby",
            lambda: [(int(self._leads), {})],
        )
        metrics.gauge("skerry.sandboxes", "Sandboxes that exist", self._read_sandboxes)
        for name, (unit, description, value) in _OF_A_NODE.items():
            read = partial(self._read_nodes, value)
            metrics.gauge(f"skerry.node.{name}", description, read, unit)

    async def keep_current(self, database: Database) -> None:
        """For the leader to run. A scrape reads what this last found, and so makes no query."""
        self._leads = True
        while metrics.is_on():
            try:
                found = await census.of_nodes(database), await census.of_sandboxes(database)
            except UnavailableError:
                # A gap in a graph is true, and an old figure would not be.
                found = [], {}
            self.nodes, self.sandboxes = found
            await asyncio.sleep(_INTERVAL_SECONDS)

    def _read_nodes(self, value: Callable[[Node], int]) -> Iterator[metrics.Reading]:
        for node in self.nodes:
            yield int(value(node)), {"skerry.node": node.name}

    def _read_sandboxes(self) -> Iterator[metrics.Reading]:
        for (state, node), count in self.sandboxes.items():
            yield count, {"skerry.state": state, "skerry.node": node}
