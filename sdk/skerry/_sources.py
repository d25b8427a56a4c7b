"""What can be written to a file, as chunks of a size that suits a message."""

import io
import os
import select
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import suppress
from functools import partial
from typing import IO, Any

from skerry._transport import Transport
from skerry.errors import InvalidArgumentError

Content = (
    bytes
    | bytearray
    | memoryview
    | str
    | IO[bytes]
    | IO[str]
    | Iterable[bytes | str]
    | AsyncIterable[bytes | str]
)

CHUNK_BYTES = 1 << 20
_WHOLE = (bytes, bytearray, memoryview, str)


def is_repeatable(content: Content) -> bool:
    return isinstance(content, _WHOLE)


async def chunks(transport: Transport, content: Content) -> AsyncGenerator[bytes, None]:
    """Small items are joined, as nobody sees a file before its end."""
    pending = bytearray()
    async for item in items(transport, content):
        if not isinstance(item, _WHOLE):
            raise InvalidArgumentError(
                f"a file is made of bytes or text, not {type(item).__name__}"
            )
        rest = memoryview(item.encode() if isinstance(item, str) else item).cast("B")
        while len(pending) + len(rest) >= CHUNK_BYTES:
            room = CHUNK_BYTES - len(pending)
            yield b"".join((pending, rest[:room]))
            pending, rest = bytearray(), rest[room:]
        pending += rest
    if pending:
        yield bytes(pending)


async def items(transport: Transport, content: Any) -> AsyncGenerator[object, None]:
    """As they come: neither joined, nor checked to be bytes or text."""
    if isinstance(content, _WHOLE):
        yield content
    elif isinstance(content, AsyncIterable):
        async for item in content:
            yield item
    elif hasattr(content, "read"):
        while item := await transport.off_loop(partial(_read, content)):
            yield item
    elif isinstance(content, Iterable):
        rest, end = iter(content), object()
        while (item := await transport.off_loop(partial(next, rest, end))) is not end:
            yield item
    else:
        yield content


def _read(file: Any) -> object:
    """A non-blocking file that has nothing yet gives None, or as text the same as at its end."""
    if isinstance(file, io.BufferedIOBase) and not _is_non_blocking(file):
        # `read` would hold back a pipe's line until a whole chunk had come.
        with suppress(io.UnsupportedOperation):
            return file.read1(CHUNK_BYTES)
    item = file.read(CHUNK_BYTES)
    if item == "" and _is_non_blocking(file):
        item = None
    while item is None:
        poll = select.poll()
        poll.register(file, select.POLLIN)
        poll.poll()
        item = file.read(CHUNK_BYTES)
    return item


def _is_non_blocking(file: Any) -> bool:
    with suppress(AttributeError, OSError):
        return not os.get_blocking(file.fileno())
    return False
