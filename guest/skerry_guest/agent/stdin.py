"""A process's standard input, which takes each byte once however often a write is repeated."""

import asyncio
import os
from collections.abc import AsyncIterator

from skerry_guest.protocol import Header, Refusal

_MAX_WRITERS = 64
_CTRL_D = b"\x04"


class Stdin:
    def __init__(self, descriptor: int, is_terminal: bool) -> None:
        self._descriptor: int | None = descriptor
        self._is_terminal = is_terminal
        self._is_mid_line = False
        self._loop = asyncio.get_running_loop()
        # The bytes taken from each writer, the one that wrote longest ago first.
        self._offsets: dict[str, int] = {}
        self._turn = asyncio.Lock()
        self._ready = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    async def write(self, data: bytes, writer: str, offset: int | None, close: bool) -> Header:
        """Writes what lies past the bytes already taken, so a repeated call writes nothing."""
        async with self._turn:
            # A named writer may have been forgotten, and is then taken at its word.
            count = self._offsets.pop(writer, (offset or 0) if writer else 0)
            self._offsets[writer] = count
            if len(self._offsets) > _MAX_WRITERS:
                del self._offsets[next(name for name in self._offsets if name)]
            taken = 0 if offset is None else count - offset
            if taken < 0 and self.is_open:
                raise Refusal(
                    "OFFSET_OUT_OF_RANGE",
                    f"offset {offset} is past the {count} bytes written so far",
                )
            # Counted as it goes, because a write that is cancelled may be repeated.
            async for size in self._send(memoryview(data)[taken:]):
                self._offsets[writer] += size
            if close:
                if self._is_terminal:
                    # In the middle of a line, the first only hands that line over.
                    async for _ in self._send(memoryview(_CTRL_D * (1 + self._is_mid_line))):
                        pass
                self.close()
            return {"offset": self._offsets[writer], "closed": not self.is_open}

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None
            self._ready.set()

    async def _send(self, data: memoryview) -> AsyncIterator[int]:
        """Yields the size of each part that has been taken."""
        while data and self._descriptor is not None:
            try:
                size = os.write(self._descriptor, data)
            except BlockingIOError:
                await self._writable(self._descriptor)
            except BrokenPipeError:
                self.close()
            else:
                self._is_mid_line = data[size - 1] not in b"\r\n"
                data = data[size:]
                yield size

    async def _writable(self, descriptor: int) -> None:
        self._ready.clear()
        self._loop.add_writer(descriptor, self._ready.set)
        try:
            await self._ready.wait()
        finally:
            if self.is_open:
                self._loop.remove_writer(descriptor)
