"""Reads a request in one way only, and rewrites it so that an upstream can read it in no other."""

import re
from dataclasses import dataclass

from skerry_common import hostnames
from skerry_gateway.http.messages import Headers, Request
from skerry_gateway.policy import Action, Opening, Speech
from skerry_gateway.refusal import Refusal

_METHOD = re.compile(rb"[A-Za-z_-]{1,32}")
_TARGET = re.compile(rb'/[!"$-~]*')
_ABSOLUTE_TARGET = re.compile(rb"(?i:(https?|wss?))://([^/?#]*)(.*)", re.DOTALL)
_AUTHORITY = re.compile(r"([^:]+)(?::([0-9]{0,5}))?")
_LENGTH = re.compile(rb"[0-9]{1,18}")
# CGI and its heirs read an underscore in a header's name as a hyphen.
_FOLD = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_", b"abcdefghijklmnopqrstuvwxyz-")
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))
_METHOD_OVERRIDES = frozenset((b"x-http-method-override", b"x-http-method", b"x-method-override"))
_DROPPED = frozenset(
    (
        *(b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te"),
        *(b"trailer", b"upgrade", b"http2-settings", b"expect", b"transfer-encoding"),
        # Front ends and frameworks let these replace the host or the path.
        *(b"forwarded", b"x-forwarded-host", b"x-forwarded-server", b"x-host", b"x-original-host"),
        *(b"x-http-host-override", b"x-original-url", b"x-rewrite-url"),
    )
)
_NOTABLE = _DROPPED | _FRAMING | _METHOD_OVERRIDES | {b"host"}


@dataclass(slots=True)
class Vetted:
    # Empty for a request to a bare address.
    name: str
    host: str
    action: Action
    path: bytes
    # With its question mark.
    query: bytes
    # With Host first, and without what concerns only the hop from the guest.
    headers: Headers
    is_websocket: bool
    takes_trailers: bool


class MisdirectedError(Refusal):
    """A request that names one site on a connection to another."""

    def __init__(self, host: str, detail: str) -> None:
        super().__init__(403, detail, "Open a connection of its own to that host.")
        self.host = host


def fold(header_name: bytes) -> bytes:
    return header_name.translate(_FOLD)


def vet(request: Request, opening: Opening) -> Vetted:
    if not _METHOD.fullmatch(request.method):
        raise Refusal(400, "its method is malformed")
    headers, notable = [], dict[bytes, list[bytes]]()
    for header in request.headers:
        key = header[0].translate(_FOLD)
        if key in _NOTABLE:
            if b"_" in header[0] and key in _FRAMING:
                raise Refusal(400, "its framing is ambiguous")
            notable.setdefault(key, []).append(header[1])
            if key in _DROPPED or key == b"host":
                continue
        headers.append(header)
    _check_framing(request, notable)

    authorities, target = notable.get(b"host", []), request.target
    if len(authorities) != 1:
        raise Refusal(400, "it must have exactly one Host header")
    if request.method.upper() == b"CONNECT":
        host = _split_authority(target or authorities[0])[0]
        raise MisdirectedError(host, "the gateway is transparent, and takes no CONNECT")
    if absolute := target[:1] != b"/" and _ABSOLUTE_TARGET.fullmatch(target):
        authorities = [*authorities, absolute[2]]
        target = absolute[3] if absolute[3].startswith(b"/") else b"/" + absolute[3]
    if not _TARGET.fullmatch(target) and (request.method, target) != (b"OPTIONS", b"*"):
        raise Refusal(400, "its target is malformed")
    host, port = _agree(authorities, opening)

    path, mark, query = target.partition(b"?")
    methods = {request.method.decode()}
    for key in _METHOD_OVERRIDES.intersection(notable):
        methods |= {m.strip().decode("latin-1") for v in notable[key] for m in v.split(b",")}
    return Vetted(
        name=opening.name or ("" if host == str(opening.address) else host),
        host=host,
        action=Action(methods, path.decode("ascii")),
        path=path,
        query=mark + query,
        headers=[(b"Host", (f"{host}:{port}" if port else host).encode()), *headers],
        is_websocket=request.method == b"GET"
        and any(value.lower() == b"websocket" for value in notable.get(b"upgrade", ())),
        takes_trailers=any(b"trailers" in value.lower() for value in notable.get(b"te", ())),
    )


def _check_framing(request: Request, notable: dict[bytes, list[bytes]]) -> None:
    lengths = notable.get(b"content-length", [])
    if len(lengths) + len(notable.get(b"transfer-encoding", ())) > 1:
        raise Refusal(400, "its framing is ambiguous")
    body = request.body
    for length in lengths:
        if not _LENGTH.fullmatch(length) or (isinstance(body, bytes) and int(length) != len(body)):
            raise Refusal(400, "its Content-Length is wrong")


def _agree(authorities: list[bytes], opening: Opening) -> tuple[str, int | None]:
    """Every place where a request names its site must name the connection's."""
    named = [_split_authority(authority) for authority in authorities]
    # Without TLS a connection has no name, and each request is taken to the one that it gives.
    site = opening.name or named[0][0]
    if not opening.name and (opening.speech == Speech.TLS or hostnames.as_address(site)):
        site = str(opening.address)
    for host, port in named:
        if host != site or port not in (None, opening.port):
            raise MisdirectedError(host, f"it was sent on a connection to {site}:{opening.port}")
    return named[0]


def _split_authority(authority: bytes) -> tuple[str, int | None]:
    parts = _AUTHORITY.fullmatch(authority.decode("utf-8", "replace"))
    host = parts and (hostnames.canonical(parts[1]) or hostnames.as_address(parts[1]))
    if not (parts and host):
        raise Refusal(400, "its host is malformed")
    return str(host), int(parts[2]) if parts[2] else None
