"""Carries one request to a guest's server, and its answer back."""

import aiohttp
from aiohttp import web
from yarl import URL

from skerry.errors import UnavailableError
from skerry_common.web import PIECE_BYTES
from skerry_services.e2b.addressing import Target
from skerry_services.e2b.ports import splicing, tunnel, visits
from skerry_services.e2b.ports.visits import Visit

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
            reply = await _exchange(request, session, url, visit)
        except aiohttp.ClientError as error:
            raise connection.failure or UnavailableError(
                f"the server on port {target.port} gave no valid answer ({type(error).__name__}); "
                "if it serves TLS, list the port in httpsPorts",
                "BAD_GATEWAY",
            ) from None
        if connection.failure and reply.content_length is None and reply.status != 101:
            raise connection.failure
        return reply


async def _exchange(
    request: web.Request, session: aiohttp.ClientSession, url: URL, visit: Visit
) -> web.StreamResponse:
    body = visit.body or (request.content.iter_any() if request.body_exists else None)
    if is_websocket := request.headers.get("Upgrade", "").lower() == "websocket":
        if body or "upgrade" not in request.headers.get("Connection", "").lower():
            return web.Response(status=400, text="that is not a WebSocket handshake\n")
        visit.headers.update(splicing.UPGRADE)
    async with session.request(
        request.method, url, headers=visit.headers, data=body, allow_redirects=False
    ) as answer:
        if is_websocket and answer.status == 101:
            return await splicing.splice(request, answer)
        reply = web.StreamResponse(status=answer.status, headers=visits.end_to_end(answer.headers))
        await reply.prepare(request)
        async for piece in answer.content.iter_any():
            await reply.write(piece)
    return reply
