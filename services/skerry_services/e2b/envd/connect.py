"""The Connect protocol, with JSON messages: https://connectrpc.com/docs/protocol."""

import asyncio
import json
import re
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import web

from skerry.errors import InvalidArgumentError, SkerryError, quoted
from skerry_common.interceptor import explaining_failures
from skerry_common.tasks import in_background
from skerry_common.validation import check_size
from skerry_services.e2b import failures, limits, room, wire
from skerry_services.e2b.envd.guests import Guest, guest_of
from skerry_services.e2b.wire import Json, Model

M = TypeVar("M", bound=Model)
Unary = Callable[[Guest, M], Awaitable[Json]]
Streaming = Callable[[Guest, M, float | None], AsyncGenerator[Json, None]]
Gathering = Callable[[Guest, AsyncGenerator[M, None]], Awaitable[Json]]

_HEAD = struct.Struct(">BI")
_END = 2
_STREAM_TYPE = "application/connect+json"
_KEEPALIVE_SECONDS = 50


@dataclass(frozen=True)
class Service:
    """Its methods are decorators, one for each kind of call."""

    name: str
    routes: web.RouteTableDef

    def unary(self, method: str, model: type[M]) -> Callable[[Unary[M]], None]:
        def register(work: Unary[M]) -> None:
            @self.routes.post(f"/{self.name}/{method}")
            async def handle(request: web.Request) -> web.Response:
                try:
                    _check_type(request, "application/json")
                    guest = guest_of(request)
                    return web.json_response(await work(guest, await wire.body(request, model)))
                except SkerryError as error:
                    failure = failures.of_guest(error)
                    return web.json_response(failure.as_connect_error(), status=failure.status)

        return register

    def streaming(
        self, method: str, model: type[M], keepalive: Json
    ) -> Callable[[Streaming[M]], None]:
        """The work is given the call's timeout, as only it knows what is to end then."""

        def register(work: Streaming[M]) -> None:
            @self.routes.post(f"/{self.name}/{method}")
            async def handle(request: web.Request) -> web.StreamResponse:
                async def responses() -> AsyncGenerator[Json, None]:
                    guest = guest_of(request)
                    first = await _only(request, model)
                    async with aclosing(work(guest, first, _timeout(request))) as events:
                        async for event in events:
                            yield event

                return await _stream(request, responses(), keepalive)

        return register

    def gathering(self, method: str, model: type[M]) -> Callable[[Gathering[M]], None]:
        def register(work: Gathering[M]) -> None:
            @self.routes.post(f"/{self.name}/{method}")
            async def handle(request: web.Request) -> web.StreamResponse:
                async def responses() -> AsyncGenerator[Json, None]:
                    async with aclosing(_messages(request, model)) as messages:
                        yield await work(guest_of(request), messages)

                return await _stream(request, responses(), None)

        return register


def frame(message: Json, flags: int = 0) -> bytes:
    data = json.dumps(message, separators=(",", ":")).encode()
    return _HEAD.pack(flags, len(data)) + data


async def _stream(
    request: web.Request, responses: AsyncGenerator[Json, None], keepalive: Json | None
) -> web.StreamResponse:
    reply = web.StreamResponse(headers={"Content-Type": _STREAM_TYPE, "X-Accel-Buffering": "no"})
    end, pinging = {}, None
    try:
        async with aclosing(responses):
            while (message := await _next(responses)) is not None:
                if not reply.prepared:
                    await reply.prepare(request)
                    if keepalive:
                        pinging = in_background(_ping(reply, keepalive, _ping_seconds(request)))
                await reply.write(frame(message))
    except SkerryError as error:
        end = {"error": failures.of_guest(error).as_connect_error()}
    finally:
        if pinging:
            pinging.cancel()
    await reply.prepare(request)
    await reply.write_eof(frame(end, _END))
    return reply


async def _next(responses: AsyncGenerator[Json, None]) -> Json | None:
    with explaining_failures():
        return await anext(responses, None)


async def _ping(reply: web.StreamResponse, keepalive: Json, seconds: float) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(seconds)
            await reply.write(frame(keepalive))


def _ping_seconds(request: web.Request) -> float:
    """An SDK whose read timeout is the call's timeout must hear something before that."""
    asked = _number(request, "Keepalive-Ping-Interval") or _KEEPALIVE_SECONDS
    return max(min(asked, (_timeout(request) or 2 * asked) / 2), 0.1)


def _timeout(request: web.Request) -> float | None:
    return _number(request, "Connect-Timeout-Ms") / 1000 or None


def _number(request: web.Request, header: str) -> float:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,20})?", text := request.headers.get(header, "0")):
        raise InvalidArgumentError(f"{header} cannot be {quoted(text)}; give a number")
    return float(text)


async def _only(request: web.Request, model: type[M]) -> M:
    try:
        async with (
            asyncio.timeout(limits.JSON_SECONDS),
            aclosing(_messages(request, model)) as messages,
        ):
            first = await anext(messages, None)
            with room.holding() as hold:
                hold(request.content.total_bytes)
                # It is read to its end, or the connection could carry no other request.
                second = await anext(messages, None)
    except TimeoutError:
        first = second = None
    if first is None or second is not None:
        raise InvalidArgumentError("this method takes one message; send exactly that")
    return first


async def _messages(request: web.Request, model: type[M]) -> AsyncGenerator[M, None]:
    """A stream may rest between its messages for any time, and not within one."""
    _check_type(request, _STREAM_TYPE)
    _ping_seconds(request)
    pieces, pending, deadline = wire.raw_pieces(request), bytearray(), None
    with room.holding() as hold:
        while piece := await _next_piece(pieces, deadline):
            pending += piece
            hold(len(pending))
            while end := _end_of_message(pending):
                yield wire.parse(model, wire.from_json(bytes(pending[_HEAD.size : end])))
                pending, deadline = pending[end:], None
                hold(len(pending))
            if pending and deadline is None:
                deadline = asyncio.get_running_loop().time() + limits.JSON_SECONDS
    if pending:
        raise wire.cut_short()


async def _next_piece(pieces: AsyncGenerator[bytes, None], deadline: float | None) -> bytes:
    try:
        async with asyncio.timeout_at(deadline):
            return await anext(pieces, b"")
    except TimeoutError:
        raise InvalidArgumentError(f"a message did not arrive in {limits.JSON_SECONDS} s") from None


def _end_of_message(pending: bytearray) -> int:
    """0 while the first is not whole."""
    if len(pending) < _HEAD.size:
        return 0
    flags, size = _HEAD.unpack_from(pending)
    if flags:
        raise failures.unsupported("compressed messages", "send them as they are")
    check_size("a message", size, limits.MAX_JSON_BYTES)
    end: int = _HEAD.size + size
    return end if len(pending) >= end else 0


def _check_type(request: web.Request, expected: str) -> None:
    if request.content_type != expected:
        raise failures.unsupported(
            f"the Content-Type {quoted(request.content_type)} here", f"use {expected}"
        )
