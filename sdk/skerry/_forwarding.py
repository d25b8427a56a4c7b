"""Carries the connections that reach a local port into a sandbox, by tasks or by threads."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Protocol

from skerry._sockets import reset_on_close
from skerry._transport import BlockingTransport, Transport
from skerry.errors import SkerryError
from skerry.v1 import port_pb2 as pb

_CHUNK_BYTES = 256 << 10
# How soon a thread that waits for a connection sees that its forward is closed.
_ACCEPT_SECONDS = 0.2


class _Local(Protocol):
    """The connection of a program on this machine."""

    async def read(self) -> bytes: ...
    async def write(self, data: bytes) -> None: ...
    def end(self) -> None: ...
    def close(self, *, reset: bool) -> None: ...


class _OnLoop:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        # So that nothing is left in a buffer here when the connection is reset.
        writer.transport.set_write_buffer_limits(0)

    async def read(self) -> bytes:
        return await self._reader.read(_CHUNK_BYTES)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def end(self) -> None:
        self._writer.write_eof()

    def close(self, *, reset: bool) -> None:
        if reset:
            reset_on_close(self._writer.get_extra_info("socket"))
        self._writer.transport.abort()


class _OnThread:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._is_closed = False

    async def read(self) -> bytes:
        data = self._sock.recv(_CHUNK_BYTES)
        if self._is_closed:
            raise ConnectionAbortedError
        return data

    async def write(self, data: bytes) -> None:
        self._sock.sendall(data)

    def end(self) -> None:
        self._sock.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool) -> None:
        self._is_closed = True
        if reset:
            reset_on_close(self._sock)
        with suppress(OSError):
            # Closing alone does not wake the thread that reads.
            self._sock.shutdown(socket.SHUT_RD)
        self._sock.close()


class Forwarder:
    def __init__(
        self,
        transport: Transport,
        target: pb.ConnectPortRequest,
        listener: socket.socket,
        on_error: Callable[[SkerryError], object] | None,
    ) -> None:
        self._transport = transport
        self._target = target
        self._listener = listener
        self._on_error = on_error
        self._server: asyncio.Server | None = None
        # Each connection, and what abandons the work on it.
        self._open: dict[_Local, Callable[[], object]] = {}
        self._is_closed = False

    async def start(self) -> None:
        if isinstance(self._transport, BlockingTransport):
            self._listener.settimeout(_ACCEPT_SECONDS)
            self._transport.alongside(self._accept())
        else:
            self._server = await asyncio.start_server(
                lambda *streams: self._take(_OnLoop(*streams)), sock=self._listener
            )

    def close(self) -> None:
        self._is_closed = True
        if self._server:
            self._server.close()
        else:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        for local, abandon in list(self._open.items()):
            local.close(reset=True)
            abandon()
        self._open.clear()

    async def _accept(self) -> None:
        while not self._is_closed:
            try:
                sock, _ = self._listener.accept()
                sock.settimeout(None)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            except TimeoutError:
                continue
            except OSError:
                # With no descriptors left, it would fail again at once.
                time.sleep(_ACCEPT_SECONDS)
                continue
            self._take(_OnThread(sock))

    def _take(self, local: _Local) -> None:
        self._open[local] = lambda: None
        if self._is_closed:
            self.close()
            return
        abandon = self._transport.alongside(self._carry(local))
        # A thread may be done by now, and cannot be abandoned anyway.
        if self._server:
            self._open[local] = abandon

    async def _carry(self, local: _Local) -> None:
        async def requests() -> AsyncIterator[pb.ConnectPortRequest]:
            yield self._target
            while data := await local.read():
                yield pb.ConnectPortRequest(data=data)

        has_ended = False
        try:
            async with aclosing(self._transport.stream("ConnectPort", requests())) as responses:
                async for response in responses:
                    if data := response.data:
                        await local.write(data)
                    elif response.ended:
                        local.end()
                        has_ended = True
        except OSError:
            pass
        except SkerryError as error:
            if self._on_error and not (self._is_closed or has_ended):
                self._on_error(error)
        finally:
            self._open.pop(local, None)
            # Half of an answer must not pass for all of it.
            local.close(reset=not has_ended)
