"""A method that streams both ways, as a WebSocket.

A text frame is a message in JSON, and a binary frame is the bytes of the method's raw field. An
empty frame from the client ends its side, for which WebSockets have no word of their own.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Any

import grpc
from aiohttp import WSCloseCode, WSMsgType, web

from skerry.errors import AbortedError, InvalidArgumentError, SkerryError
from skerry_common.tasks import in_background
from skerry_services.api.http import decoding, encoding, limits
from skerry_services.api.http.routes import Route
from skerry_services.api.http.upstream import Call

# Where the close codes that are an application's own begin.
_OWN_CODES = 4000


async def serve(
    channel: grpc.aio.Channel, route: Route, request: web.Request, first: Any
) -> web.StreamResponse:
    socket = web.WebSocketResponse(max_msg_size=limits.MAX_JSON_BYTES, compress=False)
    if not socket.can_prepare(request):
        raise InvalidArgumentError(
            f"{route.method.name} streams both ways; open it as a WebSocket", "WEBSOCKET_NEEDED"
        )
    is_open = asyncio.Event()

    async def requests() -> AsyncIterator[Any]:
        yield first
        await is_open.wait()
        while (message := await _receive(socket, route)) is not None:
            yield message
        # Pings and the client's close are handled only while someone is reading.
        listening = in_background(socket.receive())
        listening.add_done_callback(lambda _: call.abandon(_left()))
        work.callback(listening.cancel)

    code, reason = int(WSCloseCode.OK), ""
    with ExitStack() as work:
        call = work.enter_context(Call(channel, route, request, requests()))
        await call.accepted()
        await socket.prepare(request)
        is_open.set()
        try:
            while (response := await call.read()) is not None:
                await _send(socket, route, response)
        except SkerryError as error:
            await socket.send_str(encoding.to_line(encoding.describe(error)))
            code, reason = _OWN_CODES + encoding.status_of(error), error.reason
    await socket.close(code=code, message=reason.encode())
    return socket


async def _receive(socket: web.WebSocketResponse, route: Route) -> Any:
    frame = await socket.receive()
    if frame.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        raise _left()
    if not frame.data:
        return None
    if frame.type == WSMsgType.TEXT:
        return decoding.from_json(route, frame.data.encode())
    if not route.option.raw_body:
        raise InvalidArgumentError(f"{route.method.name} takes no binary frames; send JSON as text")
    return route.request_type(**{route.option.raw_body: frame.data})


async def _send(socket: web.WebSocketResponse, route: Route, response: Any) -> None:
    name, data = encoding.payload(response)
    if data and name == route.option.raw_response:
        await socket.send_bytes(data)
    else:
        await socket.send_str(encoding.to_line(encoding.to_fields(response)))


def _left() -> AbortedError:
    return AbortedError("the client closed, or sent more after its empty frame", "INTERRUPTED")
