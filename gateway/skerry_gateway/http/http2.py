"""HTTP/2, towards a guest and towards an upstream.

A stream's window is opened again only as its data is passed on, so a slow reader holds back its own
sender and nothing else. The connection's window is left wide, or one such stream would stall all.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from skerry_gateway.http.h2_connection import BoundedConnection
from skerry_gateway.http.messages import (
    Body,
    Chunks,
    Handler,
    Headers,
    Request,
    Response,
    StaleLinkError,
)
from skerry_gateway.streams import CHUNK_BYTES, Stream

_GUEST_WINDOW_BYTES = 256 << 10
# An upstream is further away, so more must be in flight to keep up the rate.
_UPSTREAM_WINDOW_BYTES = 1 << 20
_CONNECTION_WINDOW_BYTES = 1 << 30
_MAX_STREAMS = 100
# How much is read before the answers to it must have been sent.
_SLICE_BYTES = 16 << 10


@dataclass
class _Channel:
    """What has arrived on one stream."""

    id: int
    headers: Headers | None = None
    content: bytearray = field(default_factory=bytearray)
    trailers: Headers = field(default_factory=list)
    has_ended: bool = False
    has_sent_data: bool = False
    has_replied: bool = False
    error: type[ConnectionError] | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None

    async def wait(self) -> None:
        if self.error:
            raise self.error
        self.changed.clear()
        await self.changed.wait()


class _Peer:
    def __init__(self, stream: Stream, *, is_client: bool, window_bytes: int) -> None:
        self._stream = stream
        self._share = stream.base.share
        self._h2 = BoundedConnection(is_client=is_client)
        self._channels: dict[int, _Channel] = {}
        self._is_closing = False
        self._can_write = True
        self._queued = asyncio.Event()
        self._drained = asyncio.Event()
        self._window_opened = asyncio.Event()
        self._h2.initiate_connection()
        self._h2.update_settings(
            {
                SettingCodes.INITIAL_WINDOW_SIZE: window_bytes,
                SettingCodes.MAX_CONCURRENT_STREAMS: _MAX_STREAMS,
                SettingCodes.ENABLE_PUSH: 0,
            }
        )
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        self._kick()

    async def run(self) -> None:
        writing = self._share.spawn(self._write())
        try:
            while data := await self._stream.read():
                for start in range(0, len(data), _SLICE_BYTES):
                    # A peer that sends pings and reads nothing must not pile up the answers.
                    await self._drained.wait()
                    for happened in self._h2.receive_frames(data[start : start + _SLICE_BYTES]):
                        for event in happened:
                            self._handle(event)
                        await self._share.turn()
                    self._kick()
        except H2Error:
            self._kick()
            await self._on_malformed()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), 1)
        finally:
            writing.cancel()
            self._is_closing = True
            for channel in list(self._channels.values()):
                self._fail(channel, ConnectionAbortedError if channel.headers else StaleLinkError)

    async def _on_malformed(self) -> None:
        pass

    def _on_request(self, channel: _Channel) -> None:
        pass

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._window_opened.set()
        elif isinstance(event, events.RequestReceived):
            opened = self._channels[event.stream_id] = _Channel(
                event.stream_id, _plain(event.headers)
            )
            self._on_request(opened)
        elif isinstance(event, events.ConnectionTerminated):
            self._is_closing = True
            for each in list(self._channels.values()):
                if event.error_code != ErrorCodes.NO_ERROR:
                    self._fail(each, ConnectionAbortedError)
                elif self._h2.config.client_side and each.id > (event.last_stream_id or 0):
                    self._fail(each, StaleLinkError)
        elif channel := self._channels.get(getattr(event, "stream_id", 0)):
            self._deliver(channel, event)
        elif isinstance(event, events.DataReceived):
            self._acknowledge(event.stream_id, event.flow_controlled_length)

    def _deliver(self, channel: _Channel, event: events.Event) -> None:
        if isinstance(event, events.ResponseReceived):
            channel.headers = _plain(event.headers)
        elif isinstance(event, events.DataReceived):
            channel.content += event.data
            self._acknowledge(channel.id, event.flow_controlled_length - len(event.data))
        elif isinstance(event, events.TrailersReceived):
            channel.trailers = _plain(event.headers)
        elif isinstance(event, events.StreamEnded):
            channel.has_ended = True
        elif isinstance(event, events.StreamReset):
            is_refused = event.error_code == ErrorCodes.REFUSED_STREAM
            self._fail(channel, StaleLinkError if is_refused else ConnectionAbortedError)
        channel.changed.set()

    def _fail(self, channel: _Channel, error: type[ConnectionError]) -> None:
        channel.error = channel.error or error
        channel.changed.set()
        self._window_opened.set()
        if channel.task:
            channel.task.cancel()

    def _body(self, channel: _Channel) -> Body:
        if channel.has_ended and not channel.trailers:
            return self._take(channel, len(channel.content))
        return self._chunks(channel)

    async def _chunks(self, channel: _Channel) -> Chunks:
        while channel.content or not channel.has_ended:
            if channel.content:
                yield self._take(channel, CHUNK_BYTES)
            else:
                await channel.wait()
        if channel.trailers:
            yield channel.trailers

    def _take(self, channel: _Channel, max_bytes: int) -> bytes:
        data = bytes(channel.content[:max_bytes])
        del channel.content[:max_bytes]
        self._acknowledge(channel.id, len(data))
        return data

    def _acknowledge(self, stream_id: int, size: int) -> None:
        if size:
            with suppress(H2Error):
                self._h2.acknowledge_received_data(size, stream_id)
            self._kick()

    def _send_head(self, channel: _Channel, headers: Headers, *, is_all: bool) -> None:
        with _as_broken_connection():
            self._h2.send_headers(channel.id, headers, end_stream=is_all)
        self._kick()

    async def _send_body(self, channel: _Channel, body: Body, *, trailers: bool) -> None:
        with _as_broken_connection():
            if isinstance(body, bytes):
                await self._send_data(channel, body)
            else:
                async for piece in body:
                    await self._share.turn()
                    if isinstance(piece, bytes):
                        await self._send_data(channel, piece)
                    elif trailers:
                        self._send_head(channel, piece, is_all=True)
                        return
            self._h2.end_stream(channel.id)
            self._kick()

    async def _send_data(self, channel: _Channel, data: bytes) -> None:
        start = 0
        while start < len(data):
            # The first piece goes out with the head, and each later one waits for the one before.
            if channel.has_sent_data:
                await self._drained.wait()
            if channel.error:
                raise channel.error
            window = self._h2.local_flow_control_window(channel.id)
            if window <= 0:
                self._window_opened.clear()
                await self._window_opened.wait()
                continue
            end = min(start + min(window, CHUNK_BYTES), len(data))
            size = self._h2.max_outbound_frame_size
            for position in range(start, end, size):
                self._h2.send_data(channel.id, data[position : min(position + size, end)])
            self._kick()
            start, channel.has_sent_data = end, True

    def _forget(self, channel: _Channel, code: ErrorCodes) -> None:
        del self._channels[channel.id]
        self._take(channel, len(channel.content))
        # A stream that both sides have ended takes no reset.
        with suppress(H2Error):
            self._h2.reset_stream(channel.id, code)
        self._kick()

    def _kick(self) -> None:
        if self._can_write:
            self._queued.set()
            self._drained.clear()

    async def _write(self) -> None:
        """The one writer, so that a cancelled request never leaves half a frame on the wire."""
        try:
            while await self._queued.wait():
                self._queued.clear()
                while data := self._h2.data_to_send():
                    await self._stream.write(data)
                self._drained.set()
        except OSError:
            self._stream.base.abort()
        finally:
            self._can_write = False
            self._drained.set()


async def serve(stream: Stream, handler: Handler) -> None:
    await _Server(stream, handler).run()


class _Server(_Peer):
    def __init__(self, stream: Stream, handler: Handler) -> None:
        super().__init__(stream, is_client=False, window_bytes=_GUEST_WINDOW_BYTES)
        self._handler = handler
        self._recording: asyncio.Task[None] | None = None

    async def _on_malformed(self) -> None:
        await self._handler.refuse_unread("it is not valid HTTP/2")

    def _on_request(self, channel: _Channel) -> None:
        if not self._handler.admit_stream():
            self._forget(channel, ErrorCodes.REFUSED_STREAM)
            if self._recording is None or self._recording.done():
                self._recording = self._share.spawn(self._record_excess())
            return

        def finished(_: object) -> None:
            self._handler.dismiss_stream()
            code = ErrorCodes.NO_ERROR if channel.has_replied else ErrorCodes.INTERNAL_ERROR
            self._forget(channel, code)

        channel.task = self._share.spawn(self._serve(channel))
        channel.task.add_done_callback(finished)

    async def _record_excess(self) -> None:
        await self._handler.refuse_unread("the sandbox has too many requests under way")

    async def _serve(self, channel: _Channel) -> None:
        # A guest that reads nothing gets no more answers queued for it.
        await self._drained.wait()
        await self._share.turn()
        pseudo, headers = _split(channel.headers or [])
        # h2 has checked that a Host header, if there is one as well, says the same.
        if b":authority" in pseudo and not any(name == b"host" for name, _ in headers):
            headers.append((b"host", pseudo[b":authority"]))
        method = pseudo[b":method"]
        request = Request(method, pseudo.get(b":path", b""), headers, self._body(channel))
        await self._handler.serve(request, partial(self._respond, channel, method))

    async def _respond(self, channel: _Channel, method: bytes, response: Response) -> None:
        body = b"" if method == b"HEAD" else response.body
        headers = [(b":status", b"%d" % response.status), *response.headers]
        self._send_head(channel, headers, is_all=not body)
        if body:
            await self._send_body(channel, body, trailers=True)
        channel.has_replied = True


class Link(_Peer):
    def __init__(self, stream: Stream, scheme: bytes) -> None:
        super().__init__(stream, is_client=True, window_bytes=_UPSTREAM_WINDOW_BYTES)
        self.users = 0
        self._scheme = scheme
        self._running = self._share.spawn(self.run())

    @property
    def has_room(self) -> bool:
        limit = min(self._h2.remote_settings.max_concurrent_streams, _MAX_STREAMS)
        return not self._is_closing and self.users < limit

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Response]:
        if self._is_closing:
            raise StaleLinkError
        (_, host), *headers = request.headers
        pseudo = [(b":method", request.method), (b":scheme", self._scheme), (b":authority", host)]
        with _as_broken_connection():
            channel, sending = _Channel(self._h2.get_next_available_stream_id()), None
        self._channels[channel.id] = channel
        try:
            head = [*pseudo, (b":path", request.target), *headers]
            self._send_head(channel, head, is_all=not request.body)
            if request.body:
                sending = self._share.spawn(self._send_request_body(channel, request.body))
            while channel.headers is None:
                await channel.wait()
            fields, headers = _split(channel.headers)
            status = fields[b":status"]
            if not (len(status) == 3 and status.isdigit() and status >= b"200"):
                raise ConnectionAbortedError
            yield Response(int(status), headers, self._body(channel))
        finally:
            if sending:
                sending.cancel()
            self._forget(channel, ErrorCodes.CANCEL)

    def close(self) -> None:
        self._running.cancel()
        self._stream.base.close()

    async def _send_request_body(self, channel: _Channel, body: Body) -> None:
        try:
            await self._send_body(channel, body, trailers=False)
        except OSError:
            self._fail(channel, ConnectionAbortedError)


@contextmanager
def _as_broken_connection() -> Iterator[None]:
    """h2's own errors may quote a header."""
    try:
        yield
    except H2Error:
        raise ConnectionAbortedError from None


def _plain(headers: Any) -> Headers:
    return [(bytes(name), bytes(value)) for name, value in headers]


def _split(fields: Headers) -> tuple[dict[bytes, bytes], Headers]:
    pseudo = {name: value for name, value in fields if name.startswith(b":")}
    return pseudo, fields[len(pseudo) :]
