"""Sockets and TLS as streams that are read on demand.

asyncio's own streams do not suit: the gateway must read a ClientHello before it chooses between TLS
and a splice of the bare socket, and asyncio's TLS keeps a 256 KiB buffer for each idle connection.
Here a write returns when the kernel has the data, so back-pressure needs no further code.
"""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, Self

from skerry_gateway.share import Share

CHUNK_BYTES = 64 << 10

_TLS_RECORD_BYTES = 16 << 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_KEEPALIVE_SECONDS = 120


class Stream(Protocol):
    @property
    def base(self) -> "SocketStream": ...

    async def read(self) -> bytes:
        """Returns nothing at the end of the stream."""

    def unread(self, data: bytes) -> None:
        """Puts bytes back for the next read."""

    async def write(self, data: bytes) -> None: ...

    async def write_eof(self) -> None: ...


class SocketStream:
    """It reads one chunk ahead, and so learns of a peer that leaves while nobody is reading."""

    def __init__(self, sock: socket.socket, share: Share) -> None:
        self.socket = sock
        self.share = share
        self.ahead = b""
        self.has_ended = False
        self.on_end: Callable[[], object] | None = None
        self._descriptor = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._error: OSError | None = None
        self._is_reading = False
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        share.streams.add(self)

    @property
    def base(self) -> Self:
        return self

    async def until_spoken(self) -> None:
        """Returns when a read would not wait."""
        while not (self.ahead or self.has_ended):
            self.read_ahead()
            self._readable = self._loop.create_future()
            await self._readable

    async def read(self) -> bytes:
        await self.until_spoken()
        await self.share.turn()
        data, self.ahead = self.ahead, b""
        if not data and self._error:
            raise self._error
        self.read_ahead()
        return data

    def unread(self, data: bytes) -> None:
        self.ahead = data + self.ahead

    async def write(self, data: bytes) -> None:
        await self.share.turn()
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                await self.until_writable()

    async def write_eof(self) -> None:
        self.socket.shutdown(socket.SHUT_WR)

    async def until_writable(self) -> None:
        self._check_open()
        self._writable = self._loop.create_future()
        self._loop.add_writer(self._descriptor, _wake, self._writable)
        try:
            await self._writable
        finally:
            if self.socket.fileno() >= 0:
                self._loop.remove_writer(self._descriptor)

    async def until_socket_is_readable(self) -> None:
        """For a caller that has stopped the reading ahead, and takes from the socket itself."""
        self._check_open()
        self._readable = self._loop.create_future()
        self._loop.add_reader(self._descriptor, _wake, self._readable)
        try:
            await self._readable
        finally:
            if self.socket.fileno() >= 0:
                self._loop.remove_reader(self._descriptor)

    def read_ahead(self) -> None:
        if not (self._is_reading or self.has_ended):
            self._is_reading = True
            self._loop.add_reader(self._descriptor, self._on_readable)

    def stop_reading_ahead(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._descriptor)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
            self.socket.close()
            self.share.streams.discard(self)
            self._is_reading, self.has_ended, self.ahead = False, True, b""
            self._error = ConnectionAbortedError()
            _wake(self._readable)
            _wake(self._writable)

    def abort(self) -> None:
        """Resets the connection, so that the peer cannot take what it has for the whole."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.close()

    def _check_open(self) -> None:
        if self.socket.fileno() < 0:
            raise ConnectionAbortedError

    def _on_readable(self) -> None:
        if len(self.ahead) >= CHUNK_BYTES:
            self.stop_reading_ahead()
            return
        try:
            data = self.socket.recv(CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            data, self._error = b"", error
        self.ahead += data
        if not data:
            self.stop_reading_ahead()
            self.has_ended = True
            if self.on_end:
                self.on_end()
        _wake(self._readable)


class TlsStream:
    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        """With a server's name this is the client's end."""
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self._has_ended = False
        self._unread = b""

    @property
    def base(self) -> SocketStream:
        return self._inner.base

    @property
    def is_http2(self) -> bool:
        return self._tls.selected_alpn_protocol() == "h2"

    async def handshake(self) -> Self:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not await self._fill():
                    raise ConnectionResetError from None
            except ssl.SSLError:
                with suppress(OSError):
                    await self._flush()
                raise
            else:
                await self._flush()
                return self

    async def read(self) -> bytes:
        pieces, self._unread = [self._unread] if self._unread else [], b""
        while not self._has_ended:
            try:
                # Asking when nothing is there would cost an exception.
                while self._incoming.pending and not self._has_ended:
                    pieces.append(self._tls.read(_TLS_RECORD_BYTES))
                    self._has_ended = not pieces[-1]
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self._has_ended = True
            # Many peers close without TLS's own goodbye. HTTP's framing shows if that cut a body.
            if pieces or self._has_ended or not await self._fill():
                break
        return b"".join(pieces)

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def write(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._inner.write(self._outgoing.read())

    async def write_eof(self) -> None:
        with suppress(ssl.SSLError):
            self._tls.unwrap()
        await self._flush()
        await self._inner.write_eof()

    async def _fill(self) -> bool:
        return self._incoming.write(await self._inner.read()) > 0

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._inner.write(self._outgoing.read())


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
