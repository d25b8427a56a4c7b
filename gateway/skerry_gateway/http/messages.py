"""Requests and responses, whichever version of HTTP carried them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from skerry_gateway.refusal import Refusal

Headers = list[tuple[bytes, bytes]]
# Pieces of content, and last any trailers.
Chunks = AsyncIterator[bytes | Headers]
# Plain bytes are a body that has all arrived.
Body = bytes | Chunks


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    # They include Host, also where it came as `:authority`.
    headers: Headers
    body: Body


@dataclass(slots=True)
class Response:
    status: int
    headers: Headers
    body: Body
    reason: bytes = b""
    # With status 101, the body is what the upstream sends from then on, and this takes the guest's.
    upstream: Callable[[bytes], Awaitable[None]] | None = None


Respond = Callable[[Response], Awaitable[None]]


class StaleLinkError(ConnectionError):
    """The upstream closed a link, or turned a request away, before it answered."""


class Handler(Protocol):
    """What the guest's end of a connection is served by."""

    async def serve(self, request: Request, respond: Respond) -> None: ...

    async def refuse_unread(self, detail: str) -> Response:
        """For what could not be taken as a request at all."""

    def admit_stream(self) -> bool: ...

    def dismiss_stream(self) -> None: ...


class Link(Protocol):
    """A connection to an upstream."""

    # How many requests have been promised a place on it.
    users: int

    @property
    def has_room(self) -> bool: ...

    def exchange(self, request: Request) -> AbstractAsyncContextManager[Response]:
        """Raises only `OSError`, here and in the response's body."""

    def close(self) -> None: ...


def page(host: str, refusal: Refusal) -> Response:
    verb = "could not reach" if refusal.status == 502 else "refused a request to"
    text = f"Skerry {verb} {host}: {refusal.detail}.\n{refusal.advice}".rstrip() + "\n"
    body = text.encode()
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
        # RFC 9209's way to say that an intermediary, and not the site, gave this answer.
        (b"Proxy-Status", b"skerry; error=" + _PROXY_ERRORS.get(refusal.status, _DENIED)),
    ]
    if refusal.retry_seconds:
        headers.append((b"Retry-After", b"%d" % refusal.retry_seconds))
    return Response(refusal.status, headers, body)


_DENIED = b"http_request_denied"
_PROXY_ERRORS = {
    400: b"http_request_error",
    502: b"destination_unavailable",
    503: b"proxy_internal_error",
}
