"""Has restores take turns. Guests that all wake at once slow each other, and time out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from skerry_common import telemetry


class Lanes:
    """One that is held for `patience_seconds` is given up, so a stuck guest blocks no other."""

    def __init__(self, count: int, patience_seconds: float = 2) -> None:
        self._free = asyncio.Semaphore(count)
        self._patience_seconds = patience_seconds

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        with telemetry.span("queue") if self._free.locked() else nullcontext():
            await self._free.acquire()
        holding = asyncio.create_task(asyncio.sleep(self._patience_seconds))
        holding.add_done_callback(lambda _: self._free.release())
        try:
            yield
        finally:
            holding.cancel()
