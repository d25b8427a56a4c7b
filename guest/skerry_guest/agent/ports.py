"""Carries a TCP connection between the node and a server in the guest.

Each side sends bytes, then `end`. The agent adds `done` once both have, or else an error. It is
always the node that hangs up, because a reset from here could overtake frames on their way.
"""

import asyncio
import socket
import struct
from contextlib import suppress

from skerry_guest import wiring
from skerry_guest.protocol import HEARTBEAT_SECONDS, Call, Connection, Frame, Refusal

# The last is what the guest's own name resolves to.
_ADDRESSES = ("127.0.0.1", "::1", wiring.TRAFFIC.guest_address, "127.0.1.1")
CONNECT_SECONDS = 10
_CHUNK_BYTES = 128 << 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def _connect(request: Frame, connection: Connection) -> None:
    skips_loopback = request.header["skip_loopback"]
    addresses = (wiring.TRAFFIC.guest_address,) if skips_loopback else _ADDRESSES
    with await _dial(addresses, request.header["port"]) as server:
        carrier = _Carrier(server, connection)
        directions = [asyncio.create_task(work) for work in (carrier.inward(), carrier.outward())]
        try:
            # Neither returns, and each raises when the node has gone.
            await asyncio.gather(*directions)
        finally:
            for direction in directions:
                direction.cancel()
            await asyncio.gather(*directions, return_exceptions=True)
            if not carrier.is_done:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


async def _dial(addresses: tuple[str, ...], port: int) -> socket.socket:
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            for address in addresses:
                with suppress(OSError):
                    return await _dial_at(address, port)
    except TimeoutError:
        raise Refusal(
            "PORT_CLOSED",
            f"port {port} in the sandbox took no connection in {CONNECT_SECONDS} s; its server is "
            "too busy, or a firewall in the sandbox is in the way",
        ) from None
    raise Refusal(
        "PORT_CLOSED", f"nothing is listening on port {port} in the sandbox; start a server there"
    )


async def _dial_at(address: str, port: int) -> socket.socket:
    server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        server.setblocking(False)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(server, (address, port))
        # With no listener, a socket that is given this very port connects to itself.
        if server.getsockname() == server.getpeername():
            raise ConnectionRefusedError
    except BaseException:
        server.close()
        raise
    return server


class _Carrier:
    """On a bare socket: after a failed write, a stream would drop what the server had answered."""

    def __init__(self, server: socket.socket, node: Connection) -> None:
        self.is_done = False
        self._server = server
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._input_is_over = asyncio.Event()
        self._is_broken = False

    async def inward(self) -> None:
        while True:
            frame = await self._node.receive()
            try:
                if frame.header.get("end"):
                    self._input_is_over.set()
                    with suppress(OSError):
                        self._server.shutdown(socket.SHUT_WR)
                elif not self._is_broken:
                    await self._loop.sock_sendall(self._server, frame.payload)
            except OSError:
                self._is_broken = True
                self._input_is_over.set()

    async def outward(self) -> None:
        await self._node.send({"connected": True})
        while data := await self._read():
            await self._node.send({}, data)
        if not self._is_broken:
            await self._node.send({"end": True})
            await self._beat_until(self._input_is_over)
        if self._is_broken:
            message = "the server in the sandbox reset the connection"
            await self._node.send({"error": "CONNECTION_RESET", "message": message})
        else:
            self.is_done = True
            await self._node.send({"done": True})
        await self._beat_until(asyncio.Event())

    async def _read(self) -> bytes:
        while True:
            try:
                return self._server.recv(_CHUNK_BYTES)
            except BlockingIOError:
                pass
            except OSError:
                self._is_broken = True
                return b""
            readable = asyncio.Event()
            self._loop.add_reader(self._server.fileno(), readable.set)
            try:
                await self._beat_until(readable)
            finally:
                self._loop.remove_reader(self._server.fileno())

    async def _beat_until(self, event: asyncio.Event) -> None:
        """A heartbeat also finds out that the node is gone, as it is for a restored guest."""
        while not event.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await event.wait()
                return
            await self._node.send({})


CALLS: dict[str, Call] = {"connect": _connect}
