"""Passes bytes both ways, unread. Between bare sockets they move by splice, inside the kernel."""

import asyncio
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from skerry_gateway.streams import CHUNK_BYTES, SocketStream, Stream

# Together they stay under what Linux lets an unprivileged user keep in pipes.
_MAX_PIPES = 32
_PIPE_BYTES = 1 << 20
_FLAGS = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class _Pipes:
    """A pipe is held only while it has data, so idle tunnels need none."""

    def __init__(self) -> None:
        self._free: list[tuple[int, int]] = []
        self._lent = 0

    @property
    def has_spare(self) -> bool:
        return self._lent < _MAX_PIPES

    @contextmanager
    def borrow(self) -> Iterator[tuple[int, int]]:
        pipe = self._free.pop() if self._free else _open_pipe()
        self._lent += 1
        try:
            yield pipe
        except BaseException:
            # It may still hold one sandbox's bytes.
            for end in pipe:
                os.close(end)
            raise
        else:
            self._free.append(pipe)
        finally:
            self._lent -= 1


_pipes = _Pipes()


async def join(guest: SocketStream, upstream: Stream) -> None:
    """Returns when both directions have ended, and raises if either breaks."""
    directions = [
        guest.share.spawn(_pass(source, target))
        for source, target in ((guest, upstream), (upstream, guest))
    ]
    try:
        done, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_EXCEPTION)
        for direction in done:
            direction.result()
    finally:
        for direction in directions:
            direction.cancel()


async def _pass(source: Stream, target: Stream) -> None:
    if isinstance(source, SocketStream) and isinstance(target, SocketStream):
        source.stop_reading_ahead()
        ahead, source.ahead = source.ahead, b""
        await target.write(ahead)
        if not source.has_ended:
            while await _splice(source, target):
                pass
            await target.write_eof()
            return
    while data := await source.read():
        await target.write(data)
    await target.write_eof()


async def _splice(source: SocketStream, target: SocketStream) -> bool:
    """Moves what has arrived. Returns False at the end of the stream."""
    await source.until_socket_is_readable()
    await source.share.turn()
    if not _pipes.has_spare:
        try:
            data = source.socket.recv(CHUNK_BYTES)
        except BlockingIOError:
            return True
        await target.write(data)
        return bool(data)
    with _pipes.borrow() as (outlet, inlet):
        try:
            left = moved = os.splice(source.socket.fileno(), inlet, _PIPE_BYTES, flags=_FLAGS)
        except BlockingIOError:
            return True
        while left:
            try:
                left -= os.splice(outlet, target.socket.fileno(), left, flags=_FLAGS)
            except BlockingIOError:
                await target.until_writable()
    return moved > 0


def _open_pipe() -> tuple[int, int]:
    pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with suppress(PermissionError):
        fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe
