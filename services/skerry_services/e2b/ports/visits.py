"""What a visitor's request is let in by, and what of it the guest is shown."""

import json
import re
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from skerry.errors import InvalidArgumentError, PermissionDeniedError, UnauthenticatedError
from skerry.v1.access_pb2 import GetIngressRequest
from skerry_services.e2b import wire
from skerry_services.e2b.addressing import (
    CONTEXTS_PORT,
    ID_HEADER,
    INTERPRETER_PORT,
    PORT_HEADER,
    TOKEN_HEADER,
    Target,
)
from skerry_services.e2b.control.network import HOST_MASK, HTTPS_PORTS
from skerry_services.e2b.envd import state
from skerry_services.e2b.envd.guests import Guest
from skerry_services.e2b.upstream import API, Api

TRAFFIC_HEADER = "E2b-Traffic-Access-Token"
_HOP_BY_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
    *("proxy-authenticate", "proxy-authorization", "proxy-connection"),
}
# What aiohttp reads in a header and will not write: controls, and bytes that are not UTF-8.
_UNSENDABLE = re.compile("[\0-\x08\n-\x1f\x7f\ud800-\udfff]")
# A token is what it opens, its kind, its key's id, any details, and a seal.
_TOKEN_START = r"(?:sbx|vol|prj)-[a-z2-7]{20}\.[a-z]+\.key-[a-z2-7]{20}\.(?:[\w-]+\.)?"
CREDENTIAL = re.compile(f"(?:skr_|e2b_|{_TOKEN_START})[0-9a-f]{{64}}")


@dataclass
class Visit:
    api: Api
    target: Target
    has_tls: bool
    headers: CIMultiDict[str]
    # In place of the request's own.
    body: bytes | None = None


async def admit(request: web.Request, target: Target) -> Visit:
    if not request.raw_path.startswith("/"):
        raise InvalidArgumentError("this is not a forward proxy; ask for a path")
    token = request.headers.get(TOKEN_HEADER, "")
    # A guest's own server may have a use for that header.
    token = token if CREDENTIAL.fullmatch(token) else ""
    api = request.app[API].acting_as(token or request.headers.get(TRAFFIC_HEADER, "").strip())
    try:
        ingress = await api.call_repeating("GetIngress", GetIngressRequest(sandbox=target.sandbox))
    except (UnauthenticatedError, PermissionDeniedError):
        raise PermissionDeniedError(
            f"this sandbox's ports need its own traffic token, in {TRAFFIC_HEADER.lower()}"
        ) from None
    notes = ingress.annotations
    has_tls = str(target.port) in notes.get(HTTPS_PORTS, "").split(",")
    visit = Visit(api, target, has_tls, _to_guest(request, target, notes.get(HOST_MASK, "")))
    if target.port != INTERPRETER_PORT:
        return visit
    if not token and request.path.split("/")[1] == "contexts":
        visit.target = target._replace(port=CONTEXTS_PORT)
    elif token and (request.method, request.path) == ("POST", "/execute"):
        # The interpreter began in the template, before the sandbox had any variables.
        asked = wire.from_json(await wire.whole(request))
        if isinstance(asked, dict):
            asked["sandbox_env"] = await state.variables(Guest(api, target.sandbox, ""))
        visit.body = json.dumps(asked).encode()
        for name in ("Content-Length", "Content-Encoding"):
            visit.headers.popall(name, None)
    return visit


def end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    named = {each.strip() for each in ",".join(headers.getall("Connection", ())).lower().split(",")}
    dropped = _HOP_BY_HOP | (named - {"content-length", "host"})
    return CIMultiDict(
        (name, _UNSENDABLE.sub("\ufffd", value))
        for name, value in headers.items()
        if name.lower() not in dropped
    )


def _to_guest(request: web.Request, target: Target, mask: str) -> CIMultiDict[str]:
    passed = end_to_end(request.headers).items()
    headers = CIMultiDict((name, value) for name, value in passed if not CREDENTIAL.search(value))
    for name in (ID_HEADER, PORT_HEADER, TRAFFIC_HEADER):
        headers.popall(name, None)
    headers["X-Forwarded-Host"] = host = headers.get("Host", "localhost")
    headers.setdefault("X-Forwarded-Proto", request.scheme)
    headers["Host"] = mask.replace("${PORT}", str(target.port)) if mask.isprintable() else ""
    headers["Host"] = headers["Host"] or host
    return headers
