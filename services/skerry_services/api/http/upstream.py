"""A call to the public gRPC API, made as the HTTP request's sender and with nothing more."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Self

import grpc
from aiohttp import web

from skerry._sending import send_all
from skerry._services import path_of
from skerry_common.calling import ACCEPTED, naming_failures
from skerry_common.tasks import in_background
from skerry_services.api.http import limits
from skerry_services.api.http.routes import Route

_PASSED_ON = ("authorization", "traceparent", "tracestate")


class Call:
    """On the wire every method is a stream each way, so this serves for all four kinds."""

    def __init__(
        self,
        channel: grpc.aio.Channel,
        route: Route,
        sender: web.Request,
        requests: AsyncIterator[Any],
    ) -> None:
        headers = ((name, sender.headers.get(name, "")) for name in _PASSED_ON)
        # gRPC takes nothing else, and no key or trace has anything else in it.
        metadata = tuple(
            (name, text) for name, text in headers if text and text.isascii() and text.isprintable()
        )
        self._call: Any = channel.stream_stream(
            path_of(route.method), response_deserializer=route.response_type.FromString
        )(metadata=metadata)
        self._failures: list[BaseException] = []
        self._ahead: list[Any] = []
        serialised = (request.SerializeToString() async for request in requests)
        self._sending = in_background(send_all(self._call, serialised, self._failures))

    async def accepted(self) -> None:
        """Raises if the call is refused. A silent stream is given the benefit of the doubt."""
        headers = in_background(self._call.initial_metadata())
        await asyncio.wait([headers], timeout=limits.KEEP_ALIVE_SECONDS)
        if headers.done() and (headers.cancelled() or ACCEPTED not in tuple(headers.result())):
            self._ahead.append(await self.read())

    async def read(self) -> Any:
        """The next response, or None once the call has ended well."""
        if self._ahead:
            return self._ahead.pop()
        try:
            with naming_failures("the API"):
                response = await self._call.read()
        except asyncio.CancelledError:
            if self._failures:
                raise self._failures[0] from None
            raise
        return None if response is grpc.aio.EOF else response

    def abandon(self, error: Exception) -> None:
        """Cancels the call, and has `read` raise this."""
        self._failures.append(error)
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()
        self._sending.cancel()
