"""Who is calling. The server runs `authenticate` before every method.

An API key opens its project, as far as its role goes. Any other caller may use only the methods
listed here, and has no `caller()` until the method has had `admit` compare its request with what
that caller was granted.
"""

import time
from contextvars import ContextVar
from typing import Any

from skerry._services import METHODS
from skerry.errors import (
    RATE_LIMITED,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
)
from skerry.v1.key_pb2 import Key
from skerry.v1.sandbox_pb2 import Ingress
from skerry_common import ids, telemetry
from skerry_common.interceptor import Context
from skerry_services.api import roles, tokens
from skerry_services.api.tokens import Grant, Kind, TokenKey
from skerry_store import keys, projects, routes
from skerry_store.database import Database
from skerry_store.keys import Bearer, Caller


def _methods_of(*services: str) -> set[str]:
    return {name for name, method in METHODS.items() if method.containing_service.name in services}


_INGRESS = {"ConnectPort", "GetIngress"}
_OPENED_BY = {
    None: {*_INGRESS, "RedeemSignature"},
    Kind.PORTS: _INGRESS,
    Kind.SANDBOX: {
        *_methods_of("ProcessService", "FileService", "MetricsService"),
        *(*_INGRESS, "GetSandbox"),
    },
    Kind.VOLUME: _methods_of("FileService") - {"CreateWatch", "PollWatch"},
    Kind.UPLOAD: {"CreateUpload"},
    Kind.READ: {"ReadFile"},
    Kind.WRITE: {"WriteFile"},
}

_caller: ContextVar[Caller] = ContextVar("caller")
_bearer: ContextVar[Bearer] = ContextVar("bearer")
_key: ContextVar[str] = ContextVar("key", default="")
_grant: ContextVar[Grant | None] = ContextVar("grant", default=None)


async def authenticate(
    database: Database, token_key: TokenKey, context: Context, method: str
) -> None:
    with telemetry.span("authenticate"):
        metadata, name = dict(tuple(context.invocation_metadata() or ())), method.rpartition("/")[2]
        scheme, _, key = str(metadata.get("authorization", "")).strip().partition(" ")
        key = key.strip()
        if scheme.lower() != "bearer":
            if name not in _OPENED_BY[None]:
                raise _no_key()
        elif "." in key:
            grant = _checked(tokens.read(await token_key.get(), key), name)
            await _let_in(database, await keys.bearer_with_id(database, grant.key_id), name)
            _grant.set(grant)
        else:
            found = await _let_in(database, await keys.bearer_of(database, key), name)
            _caller.set(found.caller)
            _key.set(key)


async def _let_in(database: Database, found: Bearer | None, method: str) -> Bearer:
    if found is None:
        raise UnauthenticatedError(
            "the API key is not valid here; correct or unset SKERRY_API_KEY, or get one from "
            "`sudo skerry env`",
            "API_KEY_INVALID",
        )
    if found.state != Key.STATE_ACTIVE:
        raise ended(found.id, found.state)
    roles.check_method(found.role, method)
    rate = found.requests_per_second
    if rate and not await projects.count_request(database, found.project_id, rate):
        raise ResourceExhaustedError(
            f"the project's quota of requests_per_second is {rate}; slow down, or ask the operator "
            "for more",
            RATE_LIMITED,
        )
    _bearer.set(found)
    return found


async def admit(database: Database, request: Any) -> None:
    """Refuses a request that goes beyond its caller's token, or narrows it to that."""
    if has_key():
        return
    grant = _grant.get()
    if grant is None and not ids.has_form(ids.SANDBOX_PREFIX, request.sandbox):
        raise _no_key()
    subject = grant.subject if grant else request.sandbox
    if getattr(request, "sandbox", subject) != subject:
        raise _beyond(f"it is for {subject} alone")
    if not (found := await routes.owner_and_ingress(database, subject)):
        reason = "VOLUME_NOT_FOUND" if grant and grant.kind == Kind.VOLUME else "SANDBOX_NOT_FOUND"
        raise NotFoundError(f"{subject} does not exist any more", reason)
    owner, ingress = found[0], Ingress(**found[1])
    if grant is None and not ingress.public:
        raise _no_key()
    if grant is None or grant.kind == Kind.PORTS:
        _keep_to_ingress(request, ingress)
    elif grant.kind in (Kind.READ, Kind.WRITE):
        if request.path != (grant.name or request.path):
            raise _beyond("it is for another path")
        request.user, request.cwd, request.root = grant.user, "~", ""
    elif grant.kind == Kind.UPLOAD:
        request.alias = grant.name
    _caller.set(owner)


def caller() -> Caller:
    return _caller.get()


def bearer() -> Bearer:
    """The caller's key, or the one that made its token."""
    return _bearer.get()


def key_id() -> str:
    """That key's id, or nothing if the caller has neither."""
    found = _bearer.get(None)
    return found.id if found else ""


def ended(id: str, state: int) -> UnauthenticatedError:
    what, reason = (
        ("has expired", "EXPIRED") if state == Key.STATE_EXPIRED else ("was revoked", "REVOKED")
    )
    return UnauthenticatedError(
        f"the API key {id} {what}, and its tokens with it; ask an admin for a new one",
        f"API_KEY_{reason}",
    )


def has_key() -> bool:
    return bool(_key.get())


def callers_key() -> str:
    """For work that goes on through the public API, on the caller's behalf."""
    return _key.get()


def _checked(grant: Grant | None, method: str) -> Grant:
    if grant is None:
        raise UnauthenticatedError("the token is not valid here", "TOKEN_INVALID")
    if grant.expiry and grant.expiry < time.time():
        raise UnauthenticatedError("the token has expired; get a new one", "TOKEN_EXPIRED")
    if method not in _OPENED_BY[grant.kind]:
        raise _beyond(f"{method} needs an API key, or another token")
    return grant


def _keep_to_ingress(request: Any, ingress: Ingress) -> None:
    if hasattr(request, "port"):
        if request.port in ingress.private_ports:
            raise PermissionDeniedError(
                f"port {request.port} is private; use the sandbox's own token", "PORT_PRIVATE"
            )
        request.skip_loopback |= ingress.private_loopback


def _beyond(why: str) -> PermissionDeniedError:
    return PermissionDeniedError(f"the token does not open this: {why}", "TOKEN_TOO_NARROW")


def _no_key() -> UnauthenticatedError:
    return UnauthenticatedError(
        "the call has no API key; send `authorization: Bearer KEY`, with the key that "
        "`skerry env` prints",
        "API_KEY_MISSING",
    )
