"""HTTP/1.1 and the WebSocket upgrade, towards a guest and towards an upstream."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import h11

from skerry_gateway import limits
from skerry_gateway.dialer import Line
from skerry_gateway.http.messages import (
    Body,
    Chunks,
    Handler,
    Request,
    Response,
    StaleLinkError,
)
from skerry_gateway.streams import Stream

# A client may close its sending half and still be waiting for the answer.
_HANG_UP_GRACE_SECONDS = 5
# Closing on unread input would reset the connection, and the client could lose the answer.
_LINGER_SECONDS = 2
# Parsing is not interrupted, so this bounds how long a run of tiny chunks keeps others waiting.
_CHUNKS_AT_ONCE = 128
_END_OF_HEAD = re.compile(rb"\n\r?\n")
# h11 quietly merges lengths that agree, and joins folded lines.
_AMBIGUOUS = re.compile(
    rb"\n[ \t]|\ncontent-length:(?:[^\n]*,|.*\ncontent-length:)", re.IGNORECASE | re.DOTALL
)
_REASONS = {status.value: status.phrase.encode() for status in HTTPStatus}
_END = h11.EndOfMessage()


class _Peer:
    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self._stream = stream
        self._http = h11.Connection(role, limits.MAX_HEAD_BYTES)

    def _body(self) -> Body:
        """Most bodies come with their head, and need no iterator."""
        pieces: list[bytes] = []
        while type(event := self._http.next_event()) is h11.Data and len(pieces) < _CHUNKS_AT_ONCE:
            pieces.append(event.data)
        content = b"".join(pieces)
        if type(event) is h11.EndOfMessage and not event.headers:
            return content
        return self._chunks(content, event)

    async def _chunks(self, content: bytes, event: object) -> Chunks:
        try:
            if content:
                yield content
            while not isinstance(event, h11.EndOfMessage):
                if isinstance(event, h11.Data):
                    yield bytes(event.data)
                else:
                    await self._receive_more()
                event = self._http.next_event()
        except h11.RemoteProtocolError:
            raise ConnectionAbortedError from None
        if event.headers:
            yield event.headers.raw_items()

    async def _receive_more(self) -> None:
        self._http.receive_data(await self._stream.read())

    async def _send_body(self, head: bytes, body: Body, *, trailers: bool) -> None:
        if isinstance(body, bytes):
            content = self._http.send(h11.Data(body)) if body else b""
            await self._stream.write(head + content + self._http.send(_END))
            return
        await self._stream.write(head)
        end = _END
        async for piece in body:
            await self._stream.base.share.turn()
            if isinstance(piece, list):
                end = h11.EndOfMessage(headers=piece) if trailers else _END
            elif piece:
                await self._stream.write(self._http.send(h11.Data(piece)))
        await self._stream.write(self._http.send(end))

    async def _raw(self) -> AsyncIterator[bytes]:
        """What follows a switch of protocols."""
        self._stream.unread(self._http.trailing_data[0])
        while data := await self._stream.read():
            yield data


async def serve(stream: Stream, handler: Handler) -> None:
    task, timers = asyncio.current_task(), []
    assert task is not None
    later = asyncio.get_running_loop().call_later
    stream.base.on_end = lambda: timers.append(later(_HANG_UP_GRACE_SECONDS, task.cancel))
    try:
        await _Server(stream, handler).run()
    except h11.LocalProtocolError:
        # An upstream's answer does not fit HTTP/1.1, or is shorter than it said.
        raise ConnectionAbortedError from None
    finally:
        stream.base.on_end = None
        for timer in timers:
            timer.cancel()


class _Server(_Peer):
    def __init__(self, stream: Stream, handler: Handler) -> None:
        super().__init__(stream, h11.SERVER)
        self._handler = handler
        self._method = b""

    async def run(self) -> None:
        http = self._http
        while True:
            try:
                request = await self._receive()
            except (h11.RemoteProtocolError, TimeoutError) as error:
                await self._respond(await self._handler.refuse_unread(_explain(error)))
                break
            if request is None:
                return
            await self._handler.serve(request, self._respond)
            if http.our_state is not h11.DONE or http.their_state is not h11.DONE:
                break
            http.start_next_cycle()
        await self._stream.write_eof()
        with suppress(OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._stream.base.read():
                    pass

    async def _receive(self) -> Request | None:
        http, self._method = self._http, b""
        head, is_closed = http.trailing_data
        if not (head or is_closed):
            http.receive_data(head := await self._stream.read())
        if not head:
            return None
        event = http.next_event()
        if event is h11.NEED_DATA:
            async with asyncio.timeout(limits.OPENING_SECONDS):
                while event is h11.NEED_DATA:
                    http.receive_data(data := await self._stream.read())
                    head, event = head + data, http.next_event()
        end = _END_OF_HEAD.search(head)
        assert isinstance(event, h11.Request)
        assert end is not None
        self._method = event.method
        if end.start() > limits.MAX_HEAD_BYTES:
            raise h11.RemoteProtocolError("", 431)
        if _AMBIGUOUS.search(head, 0, end.start()):
            raise h11.RemoteProtocolError("ambiguous")
        return Request(event.method, event.target, event.headers.raw_items(), self._body())

    async def _receive_more(self) -> None:
        # Only a request that was allowed has its body read, so only that one is invited to send it.
        if self._http.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, headers=[], reason=b"Continue")
            await self._stream.write(self._http.send(go_on))
        await super()._receive_more()

    async def _respond(self, response: Response) -> None:
        status, headers = response.status, response.headers
        reason = response.reason or _REASONS.get(status, b"")
        if status == HTTPStatus.SWITCHING_PROTOCOLS:
            switch = h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
            await self._stream.write(self._http.send(switch))
            await self._relay(response)
            return
        if status == HTTPStatus.BAD_REQUEST:
            # Where this request ended, and so where the next begins, may be in doubt.
            headers.append((b"Connection", b"close"))
        head = self._http.send(h11.Response(status_code=status, headers=headers, reason=reason))
        has_body = self._method != b"HEAD" and status not in (204, 304)
        is_chunked = head.find(b"\nTransfer-Encoding: chunked") > 0
        await self._send_body(head, response.body if has_body else b"", trailers=is_chunked)

    async def _relay(self, response: Response) -> None:
        upstream, incoming = response.upstream, response.body
        assert upstream is not None
        assert not isinstance(incoming, bytes)

        async def forward() -> None:
            async for data in self._raw():
                await upstream(data)

        forwarding = self._stream.base.share.spawn(forward())
        try:
            async for data in incoming:
                if isinstance(data, bytes):
                    await self._stream.write(data)
        finally:
            forwarding.cancel()


def _explain(error: Exception) -> str:
    """h11's own words quote the request, which may hold a query."""
    if isinstance(error, TimeoutError):
        return f"its head took more than {limits.OPENING_SECONDS} s"
    if getattr(error, "error_status_hint", 0) == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
        return f"its head is longer than {limits.MAX_HEAD_BYTES} bytes"
    if re.search("^ambiguous|^conflicting Content-Length|^multiple Transfer", str(error)):
        return "its framing is ambiguous"
    if re.search("^Found multiple Host|^Missing mandatory Host", str(error)):
        return "it must have exactly one Host header"
    return "it is not valid HTTP/1.1; any other protocol needs a tls:// or tcp:// rule"


class Link(_Peer):
    def __init__(self, line: Line) -> None:
        super().__init__(line.stream, h11.CLIENT)
        self.users = 0
        self._line = line

    @property
    def has_room(self) -> bool:
        base = self._stream.base
        is_quiet = not (base.ahead or base.has_ended or self._http.trailing_data[0])
        return not self.users and is_quiet and self._http.our_state is h11.IDLE

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Response]:
        http, sending = self._http, None
        try:
            head = http.send(self._head(request))
            if isinstance(request.body, bytes):
                await self._send_whole(head, request.body)
            else:
                # The upstream may answer before the body ends, or as it goes.
                sending = self._stream.base.share.spawn(self._send_streaming(head, request.body))
            response = await self._receive()
        except BaseException as error:
            if sending:
                sending.cancel()
            if isinstance(error, h11.ProtocolError):
                raise ConnectionAbortedError from None
            raise
        try:
            yield response
        finally:
            if sending:
                sending.cancel()
        if http.our_state is h11.DONE and http.their_state is h11.DONE:
            http.start_next_cycle()

    def close(self) -> None:
        if self._http.our_state in (h11.IDLE, h11.MUST_CLOSE, h11.SWITCHED_PROTOCOL):
            self._stream.base.close()
        self._stream.base.abort()

    def _head(self, request: Request) -> h11.Request:
        target, headers, body = request.target, request.headers, request.body
        if (proxy_headers := self._line.proxy_headers) is not None:
            to = self._line.destination
            target = f"http://{to.name}:{to.port}".encode() + target.lstrip(b"*")
            headers = headers + proxy_headers
        if body and not any(name.lower() == b"content-length" for name, _ in headers):
            if isinstance(body, bytes):
                headers = [*headers, (b"Content-Length", b"%d" % len(body))]
            else:
                headers = [*headers, (b"Transfer-Encoding", b"chunked")]
        return h11.Request(method=request.method, target=target, headers=headers)

    async def _send_whole(self, head: bytes, body: bytes) -> None:
        # If it has stopped reading, its answer may say why.
        with suppress(OSError):
            await self._send_body(head, body, trailers=False)

    async def _send_streaming(self, head: bytes, body: Chunks) -> None:
        async def watched() -> Chunks:
            try:
                async for piece in body:
                    yield piece
            except OSError:
                self._stream.base.abort()
                raise

        try:
            await self._send_body(head, watched(), trailers=False)
        except h11.ProtocolError:
            self._stream.base.abort()

    async def _receive(self) -> Response:
        http, has_spoken = self._http, False
        while True:
            await self._stream.base.share.turn()
            event = http.next_event()
            if event is h11.NEED_DATA:
                try:
                    data = await self._stream.read()
                except ConnectionResetError:
                    data = b""
                if not data:
                    raise ConnectionAbortedError if has_spoken else StaleLinkError
                has_spoken = True
                http.receive_data(data)
            elif isinstance(event, h11.Response):
                headers = event.headers.raw_items()
                return Response(event.status_code, headers, self._body(), event.reason)
            elif isinstance(event, h11.InformationalResponse) and event.status_code == 101:
                headers = event.headers.raw_items()
                return Response(101, headers, self._raw(), event.reason, self._stream.write)
