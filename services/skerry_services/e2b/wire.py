"""Reading requests. A field or a parameter that nothing here acts on is refused by name."""

import asyncio
import json
import zlib
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from skerry.errors import InvalidArgumentError, quoted
from skerry.limits import MAX_TIMER_SECONDS
from skerry_common.validation import check_size
from skerry_common.web import PIECE_BYTES
from skerry_services.e2b import limits, room
from skerry_services.e2b.failures import unsupported

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Seconds = Annotated[int, Field(ge=0, le=MAX_TIMER_SECONDS)]
_OFF_BY_DEFAULT = ("randomizedPlaceholder",)


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_nothing(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        known = {field.alias for field in cls.model_fields.values()}
        # `false` asks for something unless that is known to be the option's default.
        value = {k: v for k, v in value.items() if not (k in _OFF_BY_DEFAULT and v is False)}
        return {
            name: item
            for name, item in value.items()
            if item is not None and (name in known or item not in ("", {}, []))
        }


M = TypeVar("M", bound=Model)


def parse(model: type[M], value: Any) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problem = error.errors()[0]
        name = quoted(".".join(map(str, problem["loc"])) or "the body")
        if problem["type"] == "extra_forbidden":
            raise unsupported(f"the option {name}") from None
        # The value is not repeated, as it may be a secret.
        raise InvalidArgumentError(f"{name} is wrong: {problem['msg']}") from None


def from_json(data: bytes) -> Any:
    try:
        value = json.loads(data.decode("utf-8-sig").strip() or "{}")
        if b"\\u" in data:
            # Half of a surrogate pair is valid JSON, and cannot be put in a message.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise InvalidArgumentError("the body is not JSON in UTF-8") from None
    return value


async def body(request: web.Request, model: type[M]) -> M:
    return parse(model, from_json(await whole(request)))


def query(request: web.Request, model: type[M]) -> M:
    """A parameter that is repeated counts as one list, with commas."""
    given = request.query
    return parse(model, {name: ",".join(given.getall(name)) for name in given})


async def whole(request: web.Request) -> bytes:
    check_size("the body", request.content_length or 0, limits.MAX_JSON_BYTES)
    data = bytearray()
    try:
        async with asyncio.timeout(limits.JSON_SECONDS):
            with room.holding() as hold:
                async for piece in pieces(request):
                    data += piece
                    check_size("the body", len(data), limits.MAX_JSON_BYTES)
                    hold(len(data))
    except TimeoutError:
        raise InvalidArgumentError(f"the body did not arrive in {limits.JSON_SECONDS} s") from None
    return bytes(data)


def pieces(request: web.Request) -> AsyncGenerator[bytes, None]:
    """The body as it was before any Content-Encoding."""
    coding = request.headers.get("Content-Encoding", "identity").lower()
    if coding not in ("identity", "gzip"):
        raise unsupported(f"the Content-Encoding {quoted(coding)}", "use gzip, or none")
    return gunzipped(raw_pieces(request)) if coding == "gzip" else raw_pieces(request)


async def raw_pieces(request: web.Request) -> AsyncGenerator[bytes, None]:
    try:
        while piece := await request.content.read(PIECE_BYTES):
            yield piece
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise cut_short() from None


async def gunzipped(packed: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    """No piece is larger than usual, however well it was packed."""
    inflater = zlib.decompressobj(wbits=31)
    try:
        async for data in packed:
            while data or not inflater.eof:
                if inflater.eof:
                    inflater = zlib.decompressobj(wbits=31)
                piece = inflater.decompress(data, PIECE_BYTES)
                data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if piece:
                    yield piece
                    await asyncio.sleep(0)
                elif not data:
                    break
    except zlib.error:
        raise InvalidArgumentError("the body is not valid gzip") from None
    if not inflater.eof:
        raise cut_short()


def cut_short() -> InvalidArgumentError:
    return InvalidArgumentError("the body was cut short; send it again", "BODY_CUT")


def items(text: str) -> list[str]:
    return [item for item in text.split(",") if item]


class Page(Model):
    limit: Count = 0
    next_token: str = ""

    @property
    def fields(self) -> Mapping[str, Any]:
        return {"page_size": self.limit, "page_token": self.next_token}


def page(found: list[Json], next_token: str) -> web.Response:
    return web.json_response(found, headers={"X-Next-Token": next_token} if next_token else {})


def done() -> web.Response:
    return web.Response(status=204)
