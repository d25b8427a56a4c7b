"""What passes between a visitor and a guest, and what does not. Nothing here does any I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import h11

from skerry.errors import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError
from skerry_services.api.previews.links import (
    COOKIE,
    TOKEN_HEADER,
    TOKEN_PARAMETER,
    TOKEN_PREFIX,
    Origins,
)

Headers = list[tuple[bytes, bytes]]
Head = h11.Request | h11.Response | h11.InformationalResponse

_TOKEN = re.compile(f"{TOKEN_PREFIX}[0-9a-f]{{64}}".encode())
_CREDENTIAL = re.compile(rb"sk[rp]_[0-9a-f]{64}")
_PARAMETER = f"{TOKEN_PARAMETER}=".encode()
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_NEVER_HOP_BY_HOP = {b"content-length", b"transfer-encoding", b"host"}
_SET_HERE = {b"x-forwarded-host", b"x-forwarded-proto", b"forwarded", TOKEN_HEADER}
# Each would let one guest act on the hosts of the other links.
_BEYOND_THE_ORIGIN = {b"clear-site-data", b"origin-agent-cluster", b"alt-svc"}
# Another link under the same domain can plant cookies, but not crowd out the real one.
_MAX_COOKIE_TOKENS = 256


@dataclass(frozen=True)
class Claim:
    """The tokens that a request offers, and where they were."""

    place: Literal["header", "query", "cookie"]
    tokens: list[str]


def check_form(request: h11.Request) -> None:
    if not request.target.startswith(b"/"):
        raise InvalidArgumentError("this is not a forward proxy; ask for a path")
    if _value(request, b"content-length") and _value(request, b"transfer-encoding"):
        raise InvalidArgumentError("give only one of Content-Length and Transfer-Encoding")


def claim_of(request: h11.Request, origins: Origins) -> Claim:
    query = request.target.partition(b"?")[2].split(b"&")
    own_cookie = f"{origins.cookie}=".encode()
    for claim in (
        Claim("header", _tokens([_value(request, TOKEN_HEADER)], b"")),
        Claim("query", _tokens(query, _PARAMETER)[:1]),
        Claim("cookie", _tokens(list(_cookies(request)), own_cookie)[:_MAX_COOKIE_TOKENS]),
    ):
        if claim.tokens:
            return claim
    raise UnauthenticatedError(
        "this preview needs its whole link, with the token; `skerry preview` prints one",
        "PREVIEW_TOKEN_MISSING",
    )


def is_addressed_to(request: h11.Request, host: str) -> bool:
    return _value(request, b"host").lower().partition(b":")[0] == host.encode()


def check_source(request: h11.Request, origins: Origins) -> None:
    """A browser adds the cookie to what the page of another link asks for, if they share a site."""
    site, origin = _value(request, b"sec-fetch-site"), _value(request, b"origin")
    own = origins.scheme.encode() + b"://" + _value(request, b"host")
    is_own = site in (b"same-origin", b"none") or (
        not site and origin.lower() in (b"", own.lower())
    )
    is_visit = request.method == b"GET" and _value(request, b"sec-fetch-dest") in (
        b"document",
        b"iframe",
    )
    if not (is_own or is_visit):
        raise PermissionDeniedError(
            f"a page from another origin must send this preview's token, as {TOKEN_PARAMETER}",
            "PREVIEW_CROSS_ORIGIN",
        )


def is_page(request: h11.Request) -> bool:
    """Whether a browser is opening it, and would show the guest's scripts the token in its URL."""
    return request.method == b"GET" and b"text/html" in _value(request, b"accept")


def welcome(request: h11.Request, token: str, origins: Origins, seconds: int) -> Headers:
    """Of the redirect that trades the token in a URL for a cookie."""
    cookie = f"{origins.cookie}={token}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax"
    # With its host, or a path that begins with two slashes would lead to another.
    here = origins.scheme.encode() + b"://" + _value(request, b"host")
    return [
        (b"Location", here + _without_token(request.target)),
        (b"Set-Cookie", cookie.encode() + b"; Secure" * (origins.scheme == "https")),
        (b"Referrer-Policy", b"no-referrer"),
    ]


def to_guest(request: h11.Request, origins: Origins) -> h11.Request:
    """Each request has a connection of its own, so nothing that follows it can be smuggled in."""
    cookies = [each for each in _cookies(request) if not _is_ours(each)]
    kept = [
        (name, _without_token(value) if name.lower() == b"referer" else value)
        for name, value in _end_to_end(request)
        if name.lower() not in (*_SET_HERE, b"cookie")
    ]
    host = _value(request, b"host") or b"localhost"
    headers = [
        *([] if _value(request, b"host") else [(b"Host", host)]),
        *((name, value) for name, value in kept if not _CREDENTIAL.search(value)),
        *([(b"Cookie", b"; ".join(cookies))] if cookies else []),
        (b"X-Forwarded-Host", host),
        (b"X-Forwarded-Proto", origins.scheme.encode()),
        *(_UPGRADE if _wants_websocket(request) else [(b"Connection", b"close")]),
    ]
    return h11.Request(
        method=request.method, target=_without_token(request.target), headers=headers
    )


def to_visitor(
    response: h11.Response | h11.InformationalResponse, port: int, origin: str
) -> Headers:
    local = re.compile(rb"^http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0):%d(?=/|\?|$)" % port)
    headers = []
    for name, value in _end_to_end(response):
        kind = name.lower()
        if kind in _BEYOND_THE_ORIGIN or (kind == b"set-cookie" and _is_ours(value)):
            continue
        if kind == b"set-cookie":
            value = re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value).rstrip()
        elif kind == b"location":
            value = local.sub(origin.encode(), value)
        headers.append((name, value))
    if response.status_code == 101:
        return [*headers, *_UPGRADE]
    # Without this, pages of two links could agree on `document.domain` and read each other.
    return [*headers, (b"Origin-Agent-Cluster", b"?1")]


_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def _wants_websocket(request: h11.Request) -> bool:
    return request.method == b"GET" and _value(request, b"upgrade").lower() == b"websocket"


def _end_to_end(head: Head) -> Headers:
    named = {name.strip() for name in _value(head, b"connection").lower().split(b",")}
    dropped = _HOP_BY_HOP | (named - _NEVER_HOP_BY_HOP)
    return [
        (name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped
    ]


def _value(head: Head, name: bytes) -> bytes:
    return b",".join(value for each, value in head.headers if each == name)


def _cookies(request: h11.Request) -> Iterator[bytes]:
    for name, value in request.headers:
        if name == b"cookie":
            yield from filter(None, map(bytes.strip, value.split(b";")))


def _is_ours(cookie: bytes) -> bool:
    """A cookie with no name is sent back as its value alone, which can spell a name."""
    name = cookie.lstrip(b"= \t").partition(b"=")[0].strip().lower()
    return name.removeprefix(b"__host-") == COOKIE.encode() or bool(_CREDENTIAL.search(cookie))


def _tokens(items: list[bytes], prefix: bytes) -> list[str]:
    values = (item.removeprefix(prefix) for item in items if item.startswith(prefix))
    return [value.decode() for value in values if _TOKEN.fullmatch(value)]


def _without_token(url: bytes) -> bytes:
    path, _, query = url.partition(b"?")
    parts = query.split(b"&")
    kept = [part for part in parts if not part.startswith(_PARAMETER)]
    return url if kept == parts else path + (b"?" + b"&".join(kept) if kept else b"")
