"""The forms in which responses go out: JSON, events, plain text and raw bytes."""

import asyncio
import codecs
from collections import defaultdict
from contextlib import suppress
from typing import Any

from aiohttp import web

from skerry.errors import SkerryError
from skerry_common.tasks import in_background
from skerry_services.api.http import encoding, limits
from skerry_services.api.http.resuming import END, Position
from skerry_services.api.http.upstream import Call

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def as_json(fields: object, status: int = 200) -> web.Response:
    text = encoding.to_line(fields) + "\n"
    return web.Response(text=text, status=status, content_type="application/json")


async def single(call: Call) -> web.Response:
    response = await call.read()
    await call.read()
    return as_json(encoding.to_fields(response))


async def raw(request: web.Request, call: Call, field: str) -> web.StreamResponse:
    reply = await _begin(request, call, "application/octet-stream")
    while (response := await call.read()) is not None:
        await reply.write(getattr(response, field))
    return reply


async def text(request: web.Request, call: Call) -> web.StreamResponse:
    """For people: the bytes as they are, and then a line about how it ended."""
    reply = await _begin(request, call, "text/plain; charset=utf-8")
    ending: dict[str, Any] = {}
    gap = b""
    try:
        while (response := await call.read()) is not None:
            if lost := getattr(response, "lost_bytes", 0):
                await reply.write(gap + f"{encoding.to_line({'lost_bytes': lost})}\n".encode())
            if data := encoding.payload(response)[1]:
                await reply.write(data)
                gap = b"" if data.endswith(b"\n") else b"\n"
            else:
                ending = encoding.to_fields(response)
    except SkerryError as error:
        ending = encoding.describe(error)
    await reply.write(gap + f"{encoding.to_line(ending)}\n".encode())
    return reply


async def events(request: web.Request, call: Call, position: Position) -> web.StreamResponse:
    reply = await _begin(request, call, "text/event-stream")
    keeping_alive = in_background(_keep_alive(reply))
    # One for each field, because a character may be split between two of its events.
    decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(lambda: _Utf8Decoder("replace"))
    try:
        while (response := await call.read()) is not None:
            fields = encoding.to_fields(response)
            name, data = encoding.payload(response)
            if data:
                fields["text"] = decoders[name].decode(data)
            await reply.write(_event(fields, position.after(response)))
        await reply.write(_event({}, END, "end"))
    except SkerryError as error:
        await reply.write(_event(encoding.describe(error), None, "error"))
    finally:
        keeping_alive.cancel()
    return reply


def _event(fields: object, id: str | None, name: str | None = None) -> bytes:
    lines = {"event": name, "id": id, "data": encoding.to_line(fields)}
    return "".join(f"{key}: {value}\n" for key, value in lines.items() if value).encode() + b"\n"


async def _begin(request: web.Request, call: Call, content_type: str) -> web.StreamResponse:
    await call.accepted()
    # The second stops nginx from holding a stream back.
    reply = web.StreamResponse(headers={"Content-Type": content_type, "X-Accel-Buffering": "no"})
    await reply.prepare(request)
    return reply


async def _keep_alive(reply: web.StreamResponse) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(limits.KEEP_ALIVE_SECONDS)
            await reply.write(b": keep-alive\n\n")
