"""The agent's wire format.

One connection carries one call, which leaves flow control to the kernel. Both sides send frames:
two big-endian 32-bit lengths, a JSON object, then raw bytes. The first frame names its call in
`call`. A reply that holds `error` (a reason) and `message` ends the call.
"""

import asyncio
import json
import struct
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

VERSION = 1
# Room for the largest command and environment after JSON has escaped every character.
MAX_HEADER_BYTES = 8 << 20
MAX_PAYLOAD_BYTES = 1 << 20
# A silent process's stream carries an empty frame this often, to tell it from a frozen guest.
HEARTBEAT_SECONDS = 10

_LENGTHS = struct.Struct(">II")

Header = dict[str, Any]


class ProtocolError(Exception):
    """The peer sent something that is not a frame."""


class Refusal(Exception):
    """The agent understood a call and cannot carry it out."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Frame:
    header: Header
    payload: bytes = b""


class Connection:
    """Frames over a stream.

    A peer that goes away raises `ConnectionError`, whatever the socket calls it: a vsock that a
    snapshot has reset says `ENOTCONN`.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        max_header_bytes: int = MAX_HEADER_BYTES,
        max_write_bytes: int = sys.maxsize,
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._max_header_bytes = max_header_bytes
        self._max_write_bytes = max_write_bytes

    async def send(self, header: Header, payload: bytes = b"") -> None:
        encoded = json.dumps(header).encode()
        frame = memoryview(_LENGTHS.pack(len(encoded), len(payload)) + encoded + payload)
        for start in range(0, len(frame), self._max_write_bytes):
            self._writer.write(frame[start : start + self._max_write_bytes])
            try:
                await self._writer.drain()
            except OSError as error:
                raise ConnectionResetError(*error.args) from None

    async def receive(self) -> Frame:
        header_bytes, payload_bytes = _LENGTHS.unpack(await self._read(_LENGTHS.size))
        if header_bytes > self._max_header_bytes or payload_bytes > MAX_PAYLOAD_BYTES:
            raise ProtocolError(f"a frame of {header_bytes} + {payload_bytes} bytes is too large")
        try:
            header = json.loads(await self._read(header_bytes))
        except (ValueError, RecursionError):
            raise ProtocolError("a frame's header is not JSON") from None
        if not isinstance(header, dict):
            raise ProtocolError("a frame's header is not an object")
        return Frame(header, await self._read(payload_bytes))

    async def peer_left(self) -> None:
        """Returns when a peer that has nothing more to send hangs up."""
        try:
            await self._reader.read(1)
        except OSError:
            return

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Closes without waiting for a peer that may never read what is still buffered."""
        self._writer.transport.abort()

    async def _read(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the connection was closed") from None
        except OSError as error:
            raise ConnectionResetError(*error.args) from None


# How the agent answers a request.
Call = Callable[[Frame, Connection], Awaitable[None]]
