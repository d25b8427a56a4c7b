"""Reading a request's body: whole as JSON, or piece by piece as it is."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from skerry.errors import InvalidArgumentError, quoted
from skerry_common.web import PIECE_BYTES
from skerry_services.api.http import decoding, limits
from skerry_services.api.http.routes import FINISH, Route


def check_plain(request: web.Request) -> None:
    """Any other content type is let pass, because curl calls everything a form."""
    coding = request.headers.get("Content-Encoding", "identity")
    if coding.lower() != "identity":
        raise InvalidArgumentError(
            f"Content-Encoding cannot be {quoted(coding)}; send the body as it is",
            "UNSUPPORTED_BODY",
        )
    if request.content_type.startswith("multipart/"):
        raise InvalidArgumentError(
            "the body is a multipart form; send it as it is, as `curl -T` and `curl -d` do",
            "UNSUPPORTED_BODY",
        )


async def whole(request: web.Request) -> bytes:
    if (request.content_length or 0) > limits.MAX_JSON_BYTES:
        raise decoding.too_large()
    body = bytearray()
    try:
        async with asyncio.timeout(limits.JSON_SECONDS):
            while piece := await _piece(request):
                body += piece
                if len(body) > limits.MAX_JSON_BYTES:
                    raise decoding.too_large()
    except TimeoutError:
        raise InvalidArgumentError(
            f"the body did not arrive within {limits.JSON_SECONDS} s", "BODY_TOO_SLOW"
        ) from None
    return bytes(body)


async def requests(route: Route, first: Any, request: web.Request) -> AsyncIterator[Any]:
    yield first
    if field := route.option.raw_body:
        while piece := await _piece(request):
            yield route.request_type(**{field: piece})
    if FINISH in route.filled_by_raw_body:
        yield route.request_type(**{FINISH: True})


async def _piece(request: web.Request) -> bytes:
    with _explaining_cuts():
        return await request.content.read(PIECE_BYTES)


@contextmanager
def _explaining_cuts() -> Iterator[None]:
    try:
        yield
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise InvalidArgumentError("the body was cut short; send it again", "BODY_CUT") from None
