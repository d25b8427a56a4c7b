"""Joins the output that arrives while the last of it is being sent.

A pipe gives 64 KiB at a time, and at each later hop a message costs far more than its bytes do.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from skerry.v1.process_pb2 import ProcessEvent

_AHEAD_BYTES = 512 << 10
# Counted for each event, so that tiny ones are bounded too.
_EVENT_BYTES = 1024


async def joined(events: AsyncGenerator[ProcessEvent, None]) -> AsyncGenerator[ProcessEvent, None]:
    """It never waits for more, so output that is slow to come is not delayed."""
    ahead = _ReadAhead(events)
    try:
        while await ahead.has_more():
            yield ahead.take()
    finally:
        await ahead.close()


class _ReadAhead:
    def __init__(self, events: AsyncGenerator[ProcessEvent, None]) -> None:
        # Each with its data, which protobuf would copy every time that it was asked for.
        self._waiting: deque[tuple[ProcessEvent, bytes]] = deque()
        self._size_bytes = 0
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()
        self._reader = asyncio.create_task(self._read(events))
        self._reader.add_done_callback(lambda _: self._arrived.set())

    async def has_more(self) -> bool:
        """What the events raised is raised here, once all before it have been taken."""
        while not self._waiting:
            if self._reader.done():
                self._reader.result()
                return False
            self._arrived.clear()
            await self._arrived.wait()
        return True

    def take(self) -> ProcessEvent:
        first, data = self._waiting.popleft()
        kind, parts, end = first.WhichOneof("event"), [data], first.offset + len(data)
        while data and self._waiting:
            event, data = self._waiting[0]
            if (event.WhichOneof("event"), event.offset) != (kind, end):
                break
            parts.append(self._waiting.popleft()[1])
            end += len(data)
        self._size_bytes -= end - first.offset + len(parts) * _EVENT_BYTES
        self._taken.set()
        if len(parts) > 1:
            setattr(first, str(kind), b"".join(parts))
        return first

    async def close(self) -> None:
        self._reader.cancel()
        await asyncio.gather(self._reader, return_exceptions=True)

    async def _read(self, events: AsyncGenerator[ProcessEvent, None]) -> None:
        async with aclosing(events):
            async for event in events:
                data = event.stdout or event.stderr
                self._waiting.append((event, data))
                self._size_bytes += len(data) + _EVENT_BYTES
                self._arrived.set()
                while self._size_bytes >= _AHEAD_BYTES:
                    self._taken.clear()
                    await self._taken.wait()
