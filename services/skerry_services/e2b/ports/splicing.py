"""A connection that has become a WebSocket, carried as bytes.

Whole messages would have to be held, and a guest chooses how large and how many they are.
"""

import asyncio
from contextlib import suppress
from typing import Any, cast

import aiohttp
from aiohttp import web
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import StreamWriter
from multidict import CIMultiDict

from skerry_common.tasks import in_background
from skerry_common.web import PIECE_BYTES
from skerry_services.e2b.ports import visits

UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


class _End:
    """It takes the place of aiohttp's parser of frames."""

    def __init__(self, protocol: BaseProtocol) -> None:
        loop = asyncio.get_running_loop()
        self.reader = aiohttp.StreamReader(protocol, PIECE_BYTES, loop=loop)
        self._writer = StreamWriter(protocol, loop)

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.reader.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.reader.feed_eof()

    async def take_from(self, other: "_End") -> None:
        with suppress(ConnectionError, aiohttp.ClientError):
            while piece := await other.reader.read(PIECE_BYTES):
                await self._writer.write(piece)


async def splice(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    protocol = answer.connection.protocol if answer.connection else None
    if protocol is None or not protocol.upgraded:
        raise aiohttp.ClientConnectionError
    guest, visitor = _End(protocol), _End(request.protocol)
    protocol.set_parser(guest, guest.reader)
    if not protocol.is_connected():
        guest.feed_eof()
    headers = CIMultiDict(visits.end_to_end(answer.headers), **UPGRADE)
    headers.popall("Content-Length", None)
    reply = web.StreamResponse(status=101, headers=headers)
    reply.force_close()
    await reply.prepare(request)
    request.protocol.set_parser(cast(Any, visitor))
    inwards = in_background(guest.take_from(visitor))
    try:
        # A visitor that leaves cancels this.
        await visitor.take_from(guest)
    finally:
        inwards.cancel()
    return reply
