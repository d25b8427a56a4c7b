"""One HTTP request, from its route to its reply."""

import grpc
from aiohttp import web

from skerry.errors import InvalidArgumentError, NotFoundError, SkerryError, quoted
from skerry_common.interceptor import explaining_failures
from skerry_common.web import reset
from skerry_services.api.http import bodies, decoding, encoding, openapi, replies, routes, sockets
from skerry_services.api.http.resuming import END, Position
from skerry_services.api.http.routes import Route
from skerry_services.api.http.upstream import Call

_HEADERS = {
    "Cache-Control": "no-store",
    # A guest's file or output must never run as a page of this origin.
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


def application(channel: grpc.aio.Channel) -> web.Application:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            with explaining_failures():
                try:
                    return await _answer(channel, request)
                except ConnectionError:
                    return web.Response()  # The caller has gone.
        except SkerryError as error:
            if request.writer.output_size:
                reset(request)
            return _refusal(request, error)

    app = web.Application()
    app.router.add_get(openapi.PATH, _document)
    app.router.add_route("*", r"/{path:[\s\S]*}", handle)
    app.on_response_prepare.append(_add_headers)
    return app


async def _answer(channel: grpc.aio.Channel, request: web.Request) -> web.StreamResponse:
    route, variables = _find(request)
    bodies.check_plain(request)
    body = b"" if route.option.raw_body or route.is_socket else await bodies.whole(request)
    first = decoding.to_request(route, variables, request.rel_url.raw_query_string, body)
    if route.is_socket:
        return await sockets.serve(channel, route, request, first)

    has_events = route.method.server_streaming and not route.option.raw_response
    position = Position(route)
    if has_events and (last_id := request.headers.get("Last-Event-ID")):
        if last_id == END:
            # An EventSource connects again whenever a stream ends, and only this stops it.
            return web.Response(status=204)
        route, first = position.resume(first, last_id)
    with Call(channel, route, request, bodies.requests(route, first, request)) as call:
        if route.option.raw_response:
            return await replies.raw(request, call, route.option.raw_response)
        if not has_events:
            return await replies.single(call)
        if route.has_bytes and request.headers.get("Accept", "").startswith("text/plain"):
            return await replies.text(request, call)
        return await replies.events(request, call, position)


def _find(request: web.Request) -> tuple[Route, dict[str, str]]:
    path = request.rel_url.raw_path
    found = {route.verb: (route, variables) for route, variables in routes.matching(path)}
    if not found:
        raise NotFoundError(
            f"there is nothing at {quoted(path)}; {openapi.PATH} lists what there is",
            "ROUTE_NOT_FOUND",
        )
    if request.method not in found:
        raise InvalidArgumentError(
            f"{quoted(path)} does not take {request.method}; use {' or '.join(found)}", "WRONG_VERB"
        )
    return found[request.method]


def _refusal(request: web.Request, error: SkerryError) -> web.Response:
    reply = replies.as_json(encoding.describe(error), encoding.status_of(error))
    if reply.status == 401:
        reply.headers["WWW-Authenticate"] = "Bearer"
    elif reply.status == 405:
        found = routes.matching(request.rel_url.raw_path)
        reply.headers["Allow"] = ", ".join(route.verb for route, _ in found)
    if error.retry_after_seconds:
        reply.headers["Retry-After"] = str(error.retry_after_seconds)
    return reply


async def _document(request: web.Request) -> web.Response:
    return replies.as_json(openapi.document())


async def _add_headers(request: web.Request, reply: web.StreamResponse) -> None:
    reply.headers.update(_HEADERS)
