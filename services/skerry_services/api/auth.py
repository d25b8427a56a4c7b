"""Who is calling. The server runs `authenticate` before every method."""

from contextvars import ContextVar

from skerry.errors import UnauthenticatedError
from skerry_common import telemetry
from skerry_common.interceptor import Context
from skerry_store import keys
from skerry_store.database import Database
from skerry_store.keys import Caller

_caller: ContextVar[Caller] = ContextVar("caller")
_key: ContextVar[str] = ContextVar("key")


async def authenticate(database: Database, context: Context) -> None:
    with telemetry.span("authenticate"):
        metadata = dict(tuple(context.invocation_metadata() or ()))
        scheme, _, key = str(metadata.get("authorization", "")).strip().partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "the call has no API key; send `authorization: Bearer KEY`, with the key that "
                "`skerry env` prints",
                "API_KEY_MISSING",
            )
        found = await keys.authenticate(database, key.strip())
        if found is None:
            raise UnauthenticatedError(
                "the API key is not valid here; correct or unset SKERRY_API_KEY, or get one from "
                "`sudo skerry env`",
                "API_KEY_INVALID",
            )
        _caller.set(found)
        _key.set(key.strip())


def caller() -> Caller:
    return _caller.get()


def callers_key() -> str:
    """For work that goes on through the public API, on the caller's behalf."""
    return _key.get()
