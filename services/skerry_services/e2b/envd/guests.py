"""The sandbox that a request is about, and the user that it acts as."""

import base64
from typing import NamedTuple

from aiohttp import web

from skerry.errors import UnauthenticatedError
from skerry_services.e2b.addressing import TOKEN_HEADER, target_of
from skerry_services.e2b.files import Files
from skerry_services.e2b.upstream import API, Api


class Guest(NamedTuple):
    api: Api
    id: str
    # Empty for the sandbox's own.
    user: str

    @property
    def files(self) -> Files:
        return Files(*self)


def guest_of(request: web.Request) -> Guest:
    if not (token := request.headers.get(TOKEN_HEADER, "").strip()):
        raise UnauthenticatedError(f"the request has no {TOKEN_HEADER}; send the envdAccessToken")
    return opened_by(request, token, _user(request))


def opened_by(request: web.Request, token: str, user: str) -> Guest:
    """Some SDKs send only the token. If a sandbox is named too, the API sees that they agree."""
    api = request.app[API].acting_as(token)
    return Guest(api, target_of(request).sandbox or token.partition(".")[0], user)


def _user(request: web.Request) -> str:
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return ""
    try:
        return base64.b64decode(encoded.strip(), validate=True).decode().partition(":")[0]
    except ValueError:
        raise UnauthenticatedError("invalid username: it is not UTF-8 in base64") from None
