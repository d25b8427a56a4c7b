"""Namespaces built ahead of need, which takes the cost of netlink and nft out of a create."""

import asyncio
from collections.abc import Sequence

from skerry_guest.wiring import Link
from skerry_services.network import namespaces

_SPARES = 4
# Lets the create that took a spare have the processor first.
_REFILL_DELAY_SECONDS = 1


class Spares:
    """A spare is held by its descriptor alone, so none outlives this process."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._ready: list[int] = []
        self._taken = asyncio.Event()

    async def take(self) -> int:
        self._taken.set()
        return self._ready.pop() if self._ready else await self._build()

    async def fill(self) -> None:
        while len(self._ready) < _SPARES:
            self._ready.append(await self._build())

    async def keep_filled(self) -> None:
        while await self._taken.wait():
            await asyncio.sleep(_REFILL_DELAY_SECONDS)
            self._taken.clear()
            await self.fill()

    async def _build(self) -> int:
        return await asyncio.to_thread(namespaces.build, self._links)
