"""A sandbox's listening sockets, and the loops that take from them."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Address

from skerry_gateway import limits, lookups
from skerry_gateway.connection import Commons, Connection
from skerry_gateway.lookups import Lookups
from skerry_gateway.refusal import Refusal
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.spool import Attempt
from skerry_gateway.streams import SocketStream

# For when the process is out of descriptors, which trying again at once would not cure.
_REST_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Doors:
    """Until they are attended, what a guest sends waits in the kernel."""

    def __init__(self, tcp: socket.socket, udp: socket.socket) -> None:
        self._tcp = tcp
        self._udp = udp
        self._sandbox: Sandbox | None = None
        self._tasks: list[asyncio.Task[None]] = []
        for sock in (tcp, udp):
            sock.setblocking(False)

    def attend(self, commons: Commons, sandbox: Sandbox) -> None:
        if sandbox is not self._sandbox:
            self._sandbox = sandbox
            answering = Lookups(sandbox, commons.dialer)
            work = {
                self._tcp: partial(self._accept, commons, sandbox, answering),
                self._udp: partial(answering.receive, self._udp),
            }
            self._tasks = [
                sandbox.share.spawn(_whenever_readable(sock, sandbox, take))
                for sock, take in work.items()
            ]

    def close(self) -> None:
        """Connections that were accepted go on."""
        for task in self._tasks:
            task.cancel()
        for sock in (self._tcp, self._udp):
            asyncio.get_running_loop().remove_reader(sock)
            sock.close()

    async def _accept(self, commons: Commons, sandbox: Sandbox, answering: Lookups) -> None:
        sock, _ = self._tcp.accept()
        guest = SocketStream(sock, sandbox.share)
        # TPROXY leaves the address that the guest dialled as the socket's own.
        host, port = sock.getsockname()
        is_full = len(sandbox.share.streams) > limits.MAX_SOCKETS
        if is_full or sandbox.connections >= limits.MAX_CONNECTIONS:
            guest.abort()
            refusal = Refusal(503, "the sandbox has too many connections open")
            await sandbox.record_deny(Attempt("tcp", host, port), refusal)
            return

        async def serve() -> None:
            if port == lookups.PORT:
                await answering.serve_tcp(guest)
                guest.close()
            else:
                await Connection(commons, sandbox, guest).serve(IPv4Address(host), port)

        def release(_: object) -> None:
            sandbox.connections -= 1
            guest.abort()

        sandbox.connections += 1
        sandbox.share.spawn(serve()).add_done_callback(release)


async def _whenever_readable(
    sock: socket.socket, sandbox: Sandbox, take: Callable[[], Awaitable[None]]
) -> None:
    loop = asyncio.get_running_loop()
    while True:
        readable = asyncio.Event()
        loop.add_reader(sock, readable.set)
        try:
            await readable.wait()
        finally:
            if sock.fileno() >= 0:
                loop.remove_reader(sock)
        try:
            with suppress(BlockingIOError, ConnectionError):
                while True:
                    await sandbox.share.turn()
                    await take()
        except OSError as error:
            _log.warning("sandbox %s cannot be served: %s", sandbox.id, error)
            await asyncio.sleep(_REST_SECONDS)
