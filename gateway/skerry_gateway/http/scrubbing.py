"""Takes secrets out of a response, through whatever compression or framing it came in.

What cannot be read is not passed on.
"""

import codecs
import itertools
import zlib
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import replace

import wsproto.events
from wsproto.connection import Connection, ConnectionType
from wsproto.utilities import ProtocolError

from skerry_gateway.http.messages import Chunks, Headers, Response
from skerry_gateway.http.vetting import fold
from skerry_gateway.redaction import Redactor, redact
from skerry_gateway.refusal import UpstreamError
from skerry_gateway.streams import CHUNK_BYTES

_OFFERS_OF_COMPRESSION = (
    *(b"accept-encoding", b"grpc-accept-encoding", b"connect-accept-encoding"),
    b"sec-websocket-extensions",
)
_READABLE = ([b"gzip"], [b"x-gzip"], [b"deflate"])
_ENVELOPED = (b"application/grpc", b"application/connect+")
_ENVELOPE_BYTES = 5
_IS_COMPRESSED = 1
# Messages can be empty, so their number is bounded too. Other sandboxes get turns between pieces.
_PARTS_IN_A_PIECE = 128
# zlib copies what follows the end of a member, and a member can be two bytes.
_INFLATED_AT_ONCE_BYTES = 8 << 10


def ask_for_readable(headers: Headers) -> Headers:
    takes_gzip = any(
        fold(name) == b"accept-encoding" and b"gzip" in value for name, value in headers
    )
    kept = [header for header in headers if fold(header[0]) not in _OFFERS_OF_COMPRESSION]
    return [*kept, (b"Accept-Encoding", b"gzip" if takes_gzip else b"identity")]


def scrub(response: Response, needles: Collection[bytes]) -> Response:
    """A compressed body is passed on plain: its compressed size would say much about a secret."""
    codings = [
        coding
        for value in _values(response.headers, b"content-encoding")
        for coding in value.lower().replace(b",", b" ").split()
        if coding != b"identity"
    ]
    is_unreadable = codings and codings not in _READABLE
    if is_unreadable or _values(response.headers, b"sec-websocket-extensions"):
        raise UpstreamError("it answered in an encoding that cannot be checked for secrets")
    dropped = (b"content-encoding", b"content-length") if codings else ()
    headers = _redact_headers([h for h in response.headers if h[0].lower() not in dropped], needles)

    body = response.body
    if body and codings:
        body = _inflate(_as_chunks(body) if isinstance(body, bytes) else body)
    content_type = b"".join(_values(response.headers, b"content-type")).lower()
    if body and content_type.startswith(_ENVELOPED) and b"-text" not in content_type:
        body = _envelopes(_as_chunks(body) if isinstance(body, bytes) else body, needles)
    elif isinstance(body, bytes):
        body = redact(body, needles)
    else:
        body = (_messages if response.upstream else _content)(body, needles)
    reason = redact(response.reason, needles)
    return Response(response.status, headers, body, reason, response.upstream)


async def _content(chunks: Chunks, needles: Collection[bytes]) -> Chunks:
    redactor, trailers = Redactor(needles), None
    async for piece in chunks:
        if isinstance(piece, bytes):
            yield redactor.feed(piece)
        else:
            trailers = piece
    yield redactor.flush()
    if trailers:
        yield _redact_headers(trailers, needles)


async def _envelopes(chunks: Chunks, needles: Collection[bytes]) -> Chunks:
    """gRPC's messages. Nothing is held back at the end of one, as the client may be waiting."""
    redactor, envelope, left = Redactor(needles), b"", 0
    async for piece in chunks:
        if not isinstance(piece, bytes):
            yield _redact_headers(piece, needles)
            continue
        cleaned, position = [], 0
        while position < len(piece):
            part = piece[position : position + (left or _ENVELOPE_BYTES - len(envelope))]
            position += len(part)
            cleaned.append(redactor.feed(part))
            if left:
                left -= len(part)
            elif len(envelope := envelope + part) == _ENVELOPE_BYTES:
                if envelope[0] & _IS_COMPRESSED:
                    raise ConnectionAbortedError
                envelope, left = b"", int.from_bytes(envelope[1:])
            if not (left or envelope):
                cleaned.append(redactor.flush())
            if len(cleaned) >= _PARTS_IN_A_PIECE:
                yield b"".join(cleaned)
                cleaned.clear()
        yield b"".join(cleaned)
    yield redactor.flush()


async def _messages(chunks: Chunks, needles: Collection[bytes]) -> Chunks:
    """A WebSocket's messages, which may come in any number of frames."""
    reader, writer = Connection(ConnectionType.CLIENT), Connection(ConnectionType.SERVER)
    redactor, text = Redactor(needles), codecs.getincrementaldecoder("utf-8")("replace")

    def clean(event: wsproto.events.Event) -> wsproto.events.Event:
        if isinstance(event, wsproto.events.Message):
            is_text, is_last = isinstance(event.data, str), event.message_finished
            data = redactor.feed(event.data.encode() if is_text else bytes(event.data))
            data += redactor.flush() if is_last else b""
            return replace(event, data=text.decode(data, is_last) if is_text else data)
        if isinstance(event, wsproto.events.CloseConnection):
            return replace(event, reason=redact((event.reason or "").encode(), needles).decode())
        assert isinstance(event, wsproto.events.Ping | wsproto.events.Pong)
        return replace(event, payload=redact(bytes(event.payload), needles))

    try:
        async for piece in chunks:
            assert isinstance(piece, bytes)
            reader.receive_data(piece)
            frames = (writer.send(clean(event)) for event in reader.events())
            while cleaned := b"".join(itertools.islice(frames, _PARTS_IN_A_PIECE)):
                yield cleaned
    except ProtocolError:
        raise ConnectionAbortedError from None


async def _inflate(chunks: Chunks) -> Chunks:
    inflater = _Inflater()
    try:
        async for piece in chunks:
            if isinstance(piece, bytes):
                for start in range(0, len(piece), _INFLATED_AT_ONCE_BYTES):
                    for plain in inflater.feed(piece[start : start + _INFLATED_AT_ONCE_BYTES]):
                        yield plain
            else:
                inflater.check_whole()
                yield piece
        inflater.check_whole()
    except zlib.error:
        raise ConnectionAbortedError from None


class _Inflater:
    """gzip of any number of members, zlib, or the bare deflate that some servers send for it."""

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None
        self._start = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """In pieces of a bounded size, however well they were compressed."""
        data, self._start = self._start + data, b""
        while data or self._member:
            if self._member is None:
                if len(data) < 2:
                    self._start = data
                    return
                is_zlib = data[0] & 0x0F == 8 and int.from_bytes(data[:2]) % 31 == 0
                self._member = zlib.decompressobj(47 if is_zlib or data[:2] == b"\x1f\x8b" else -15)
            plain = self._member.decompress(data, CHUNK_BYTES)
            yield plain
            if self._member.eof:
                data, self._member = self._member.unused_data, None
            elif not (data := self._member.unconsumed_tail) and len(plain) < CHUNK_BYTES:
                return

    def check_whole(self) -> None:
        if self._member or self._start:
            raise zlib.error


async def _as_chunks(body: bytes) -> AsyncIterator[bytes]:
    yield body


def _values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == wanted]


def _redact_headers(headers: Headers, needles: Collection[bytes]) -> Headers:
    whole = b"\n".join(part for header in headers for part in header)
    if not any(needle in whole for needle in needles):
        return headers
    return [(redact(name, needles), redact(value, needles)) for name, value in headers]
