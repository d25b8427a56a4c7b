"""Gives each request to one of the three surfaces, and each failure its shape."""

from aiohttp import web
from aiohttp.typedefs import Handler

from skerry.errors import SkerryError, quoted
from skerry_common import telemetry
from skerry_common.interceptor import explaining_failures
from skerry_common.web import reset
from skerry_services.e2b import control, envd, failures, ports
from skerry_services.e2b.addressing import ENVD_PORT, target_of
from skerry_services.e2b.control.describing import DOMAIN
from skerry_services.e2b.upstream import API, Api

# No cookie opens anything here, so a page of any origin can do only what its token allows.
_CORS = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
    "Access-Control-Allow-Headers": "*, Authorization",
    "Access-Control-Max-Age": "7200",
}
_FOR_A_PORT = web.RequestKey("is_for_a_port", bool)


def build(api: Api, domain: str) -> web.Application:
    app = web.Application(middlewares=[_answer])
    app[API], app[DOMAIN] = api, domain
    app.add_routes([*control.ROUTES, *envd.ROUTES])
    app.on_response_prepare.append(_allow_any_origin)
    return app


@web.middleware
async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    resource = request.match_info.route.resource
    name = f"{request.method} {resource.canonical}" if resource else "request"
    shape = failures.of_volume if request.path.startswith("/volumecontent/") else failures.of
    shape = failures.of_guest if request.match_info.handler in envd.HANDLERS else shape
    parent = {key: request.headers.get(key, "") for key in ("traceparent", "tracestate")}
    try:
        with telemetry.span(name, parent) as span, explaining_failures():
            try:
                if (target := target_of(request)).port != ENVD_PORT:
                    request[_FOR_A_PORT], shape = True, failures.of_guest
                    span.update_name("port")
                    return await ports.carry(request, target)
                if request.method == "OPTIONS":
                    return web.Response(status=204, headers=_PREFLIGHT)
                if request.match_info.http_exception:
                    route = quoted(f"{request.method} {request.raw_path.partition('?')[0]}")
                    message = f"Skerry does not support {route}; docs/e2b.md lists what works"
                    return failures.Failure(501, "unimplemented", message).as_response()
                return await handler(request)
            except ConnectionError:
                reset(request)
                return web.Response()
    except SkerryError as error:
        if request.writer.output_size > len("HTTP/1.1 100 Continue\r\n\r\n"):
            # Half of an answer must not pass for all of it.
            reset(request)
        return shape(error).as_response()


async def _allow_any_origin(request: web.Request, response: web.StreamResponse) -> None:
    if "Origin" in request.headers and not request.get(_FOR_A_PORT):
        response.headers.update(_CORS)
