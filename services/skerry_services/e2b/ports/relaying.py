"""Carries one request to a guest's server, and its answer back."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import ClientWebSocketResponse, WSCloseCode, WSMsgType, web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from skerry.errors import UnavailableError
from skerry_common.web import PIECE_BYTES
from skerry_services.e2b import limits
from skerry_services.e2b.addressing import Target
from skerry_services.e2b.ports import tunnel, visits
from skerry_services.e2b.ports.visits import Visit

_Socket = web.WebSocketResponse | ClientWebSocketResponse
_NOT_ADDED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_MAX_HEADER_BYTES = 65_536


async def carry(request: web.Request, target: Target) -> web.StreamResponse:
    visit = await visits.admit(request, target)
    url = URL(f"http://guest{request.raw_path}", encoded=True)
    async with (
        tunnel.opened(visit) as connection,
        aiohttp.ClientSession(
            connector=connection,
            connector_owner=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_NOT_ADDED,
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=PIECE_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        ) as session,
    ):
        try:
            if request.headers.get("Upgrade", "").lower() == "websocket":
                return await _carry_messages(request, session, url, visit)
            reply = await _carry_body(request, session, url, visit)
        except aiohttp.ClientError as error:
            raise connection.failure or UnavailableError(
                f"the server on port {target.port} gave no valid answer ({type(error).__name__}); "
                "if it serves TLS, list the port in httpsPorts",
                "BAD_GATEWAY",
            ) from None
        if connection.failure and reply.content_length is None:
            raise connection.failure
        return reply


async def _carry_body(
    request: web.Request, session: aiohttp.ClientSession, url: URL, visit: Visit
) -> web.StreamResponse:
    body = visit.body or (request.content.iter_any() if request.body_exists else None)
    async with session.request(
        request.method, url, headers=visit.headers, data=body, allow_redirects=False
    ) as answer:
        reply = web.StreamResponse(status=answer.status, headers=visits.end_to_end(answer.headers))
        await reply.prepare(request)
        async for piece in answer.content.iter_any():
            await reply.write(piece)
    return reply


async def _carry_messages(
    request: web.Request, session: aiohttp.ClientSession, url: URL, visit: Visit
) -> web.StreamResponse:
    offered = ",".join(visit.headers.getall("Sec-WebSocket-Protocol", ())).replace(" ", "")
    headers = [pair for pair in visit.headers.items() if not pair[0].lower().startswith("sec-webs")]
    size = limits.MAX_WEBSOCKET_MESSAGE_BYTES
    try:
        inner = await session.ws_connect(
            url,
            headers=headers,
            protocols=[each for each in offered.split(",") if each],
            autoping=False,
            max_msg_size=size,
        )
    except aiohttp.WSServerHandshakeError as error:
        if error.status < 400:
            raise
        # Its body was not read.
        kept = visits.end_to_end(CIMultiDictProxy(CIMultiDict(error.headers or {})))
        described = [pair for pair in kept.items() if not pair[0].lower().startswith("content-")]
        return web.Response(status=error.status, headers=CIMultiDict(described))
    async with inner:
        protocols = [inner.protocol] if inner.protocol else []
        outer = web.WebSocketResponse(
            protocols=protocols, autoping=False, max_msg_size=size, compress=False
        )
        if not outer.can_prepare(request):
            return web.Response(status=400, text="that is not a WebSocket handshake\n")
        await outer.prepare(request)
        await asyncio.gather(_pass_on(outer, inner), _pass_on(inner, outer))
    return outer


async def _pass_on(source: _Socket, sink: _Socket) -> None:
    code, reason = int(WSCloseCode.GOING_AWAY), b""
    kinds = (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG)
    with suppress(ConnectionError):
        while (message := await source.receive()).type in kinds:
            data = message.data.encode() if message.type == WSMsgType.TEXT else message.data
            await sink.send_frame(data, message.type)
            # One read can hold a hundred thousand messages, and a write need never wait.
            await asyncio.sleep(0)
        if message.type == WSMsgType.CLOSE:
            code, reason = message.data or WSCloseCode.OK, (message.extra or "").encode()
    await sink.close(code=code, message=reason)
