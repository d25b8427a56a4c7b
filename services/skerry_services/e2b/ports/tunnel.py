"""One connection to a guest's port, as a connector for aiohttp's client."""

import asyncio
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from tenacity import retry, retry_if_exception, stop_after_delay, wait_fixed

from skerry.errors import SkerryError
from skerry.v1 import port_pb2 as pb
from skerry_common.tasks import in_background
from skerry_common.web import PIECE_BYTES
from skerry_services.e2b import limits
from skerry_services.e2b.ports.visits import Visit

# The tunnel says who is at the other end, so a guest's certificate has nothing to prove.
_TRUSTING = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TRUSTING.check_hostname, _TRUSTING.verify_mode = False, ssl.CERT_NONE

_Responses = AsyncGenerator[pb.ConnectPortResponse, None]


class Tunnel(aiohttp.BaseConnector):
    def __init__(self, near: socket.socket, has_tls: bool) -> None:
        super().__init__(force_close=True)
        # If this is set, an answer that seems to have ended may only have been cut.
        self.failure: SkerryError | None = None
        self._near = near
        self._has_tls = has_tls

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        options: Any = {"ssl": _TRUSTING, "server_hostname": "localhost"} if self._has_tls else {}
        loop = asyncio.get_running_loop()
        try:
            # A redirect or a retry finds the socket taken: a request has one connection.
            sock = socket.socket(fileno=self._near.detach())
            return (await loop.create_connection(self._factory, sock=sock, **options))[1]
        except (OSError, ValueError):
            raise aiohttp.ClientConnectionError from None


@asynccontextmanager
async def opened(visit: Visit) -> AsyncIterator[Tunnel]:
    near, far = socket.socketpair()
    with near:
        reader, writer = await asyncio.open_connection(sock=far, limit=PIECE_BYTES)
        try:
            is_connected = asyncio.Event()
            tunnel = Tunnel(near, visit.has_tls)
            async with tunnel, aclosing(await _connect(visit, reader, is_connected)) as responses:
                is_connected.set()
                receiving = in_background(_receive(responses, writer, tunnel))
                try:
                    yield tunnel
                finally:
                    receiving.cancel()
                    await asyncio.wait([receiving])
        finally:
            writer.transport.abort()


@retry(
    # Programs start a server in the background and call it at once, and E2B lets them.
    retry=retry_if_exception(lambda error: getattr(error, "reason", "") == "PORT_CLOSED"),
    stop=stop_after_delay(limits.PORT_PATIENCE_SECONDS),
    wait=wait_fixed(0.1),
    reraise=True,
)
async def _connect(
    visit: Visit, reader: asyncio.StreamReader, is_connected: asyncio.Event
) -> _Responses:
    async def requests() -> AsyncIterator[pb.ConnectPortRequest]:
        yield pb.ConnectPortRequest(sandbox=visit.target.sandbox, port=visit.target.port)
        await is_connected.wait()
        with suppress(ConnectionError):
            while data := await reader.read(PIECE_BYTES):
                yield pb.ConnectPortRequest(data=data)

    responses = visit.api.stream("ConnectPort", requests())
    await anext(responses)
    return responses


async def _receive(responses: _Responses, writer: asyncio.StreamWriter, tunnel: Tunnel) -> None:
    with suppress(OSError):
        try:
            async for response in responses:
                if response.ended:
                    break
                writer.write(response.data)
                await writer.drain()
        except SkerryError as error:
            tunnel.failure = error
        writer.write_eof()
