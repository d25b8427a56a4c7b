"""The public API, as the sender of one request may use it."""

import copy
from typing import Self

import grpc
from aiohttp import web

from skerry._transport import AsyncTransport
from skerry.config import Connection
from skerry.errors import UnauthenticatedError
from skerry.v1.access_pb2 import CreateAccessTokenRequest
from skerry_common.calling import trace_metadata


class Api(AsyncTransport):
    def __init__(self, url: str, channel: grpc.aio.Channel) -> None:
        super().__init__(Connection(url, ""))
        self._channel = channel
        self._was_reached = True

    def acting_as(self, credential: str) -> Self:
        """A view on the same channel. The credential is a key, a token or nothing."""
        if not (credential.isascii() and credential.isprintable() and len(credential) < 4096):
            raise UnauthenticatedError("the key or token is not valid here", "TOKEN_INVALID")
        view = copy.copy(self)
        bearer = [("authorization", f"Bearer {credential}")] if credential else []
        view._metadata = (*bearer, *trace_metadata())  # type: ignore[assignment]
        return view

    async def token(self, request: CreateAccessTokenRequest) -> str:
        return str((await self.call_repeating("CreateAccessToken", request)).token)


API = web.AppKey("api", Api)


def with_key(request: web.Request) -> Api:
    """Some of E2B's SDKs refuse a key that does not begin as theirs do."""
    if not (key := request.headers.get("X-API-Key", "").strip() or bearer(request)):
        raise UnauthenticatedError(
            'the request has no X-API-Key; set it with eval "$(skerry env)"', "API_KEY_MISSING"
        )
    return request.app[API].acting_as(f"skr_{key[4:]}" if key.startswith("e2b_") else key)


def bearer(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
