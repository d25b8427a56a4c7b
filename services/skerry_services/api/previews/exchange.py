"""One visitor's connection, and each request that it carries to a guest."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NoReturn

import h11

from skerry import errors
from skerry._sockets import reset_on_close
from skerry_common.tasks import in_background
from skerry_services.api.parts import Parts
from skerry_services.api.previews import headers
from skerry_services.api.previews.limits import HEAD_SECONDS, MAX_HEAD_BYTES
from skerry_services.api.previews.links import Origins
from skerry_services.api.previews.tunnel import Tunnel
from skerry_store import previews
from skerry_store.previews import Preview

RECHECK_SECONDS = 2
_LINGER_SECONDS = 5
_CHUNK_BYTES = 128 << 10
_STATUSES: dict[type[Exception], HTTPStatus] = {
    errors.InvalidArgumentError: HTTPStatus.BAD_REQUEST,
    errors.UnauthenticatedError: HTTPStatus.UNAUTHORIZED,
    errors.PermissionDeniedError: HTTPStatus.FORBIDDEN,
    errors.UnavailableError: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.ResourceExhaustedError: HTTPStatus.SERVICE_UNAVAILABLE,
}


class Visitor:
    def __init__(
        self,
        parts: Parts,
        origins: Origins,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._database = parts.database
        self._relay = parts.relay
        self._origins = origins
        self._reader = reader
        self._writer = writer
        # So that a write which has returned is the kernel's, and outlasts the close.
        writer.transport.set_write_buffer_limits(0)
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        self._is_head = False
        self._is_websocket = False

    async def serve(self) -> None:
        try:
            with suppress(OSError):
                while await self._serve_one():
                    self._http.start_next_cycle()
                await self._part()
        finally:
            self._writer.transport.abort()

    async def _serve_one(self) -> bool:
        """Says whether the connection can carry another."""
        try:
            self._is_head = False
            async with asyncio.timeout(HEAD_SECONDS):
                request = await self._next_event()
            if not isinstance(request, h11.Request):
                return False
            self._is_head = request.method == b"HEAD"
            await self._answer(request)
        except h11.ProtocolError as error:
            status = HTTPStatus(error.error_status_hint)
            await self._refuse(status, f"that is not an HTTP/1.1 request ({status.phrase})")
        except errors.SkerryError as error:
            await self._refuse(_STATUSES.get(type(error), HTTPStatus.BAD_GATEWAY), str(error))
        return self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}

    async def _answer(self, request: h11.Request) -> None:
        headers.check_form(request)
        claim = headers.claim_of(request, self._origins)
        # No browser opens a page with a header of its choosing, so that may come under any host.
        found = [
            each
            for each in await previews.opened_by(self._database, claim.tokens)
            if claim.place == "header"
            or headers.is_addressed_to(request, self._origins.host(each.id))
        ]
        if not found:
            raise _no_such_link()
        if claim.place == "cookie":
            headers.check_source(request, self._origins)
        if claim.place == "query" and headers.is_page(request):
            seconds = int(_seconds_left(found[0])) + 1
            welcome = headers.welcome(request, claim.tokens[0], self._origins, seconds)
            await self._say(HTTPStatus.SEE_OTHER, "", welcome)
        else:
            await self._carry(request, found[0])

    async def _carry(self, request: h11.Request, preview: Preview) -> None:
        guest = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        head = guest.send(headers.to_guest(request, self._origins))
        async with Tunnel(self._relay, preview).connected() as tunnel:
            await tunnel.write(head)
            tasks = [
                asyncio.create_task(self._inward(guest, tunnel)),
                asyncio.create_task(self._outward(guest, tunnel, preview)),
                asyncio.create_task(self._watch(preview)),
            ]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            done.pop().result()

    async def _inward(self, guest: h11.Connection, tunnel: Tunnel) -> None:
        """Ends when the visitor leaves, which a silent guest would never find out otherwise."""
        while isinstance(event := await self._next_event(), h11.Data):
            await tunnel.write(guest.send(event))
        await tunnel.write(guest.send(h11.EndOfMessage()))
        while data := await self._reader.read(_CHUNK_BYTES):
            if self._is_websocket:
                await tunnel.write(data)
                continue
            self._http.receive_data(data)
            if len(self._http.trailing_data[0]) > MAX_HEAD_BYTES:
                # Further requests can wait in the kernel for their turn.
                await asyncio.Future()
        if not self._is_websocket:
            raise ConnectionResetError
        await tunnel.end()
        await asyncio.sleep(_LINGER_SECONDS)

    async def _outward(self, guest: h11.Connection, tunnel: Tunnel, preview: Preview) -> None:
        origin = self._origins.origin(preview.id)
        try:
            while not isinstance(event := guest.next_event(), h11.EndOfMessage):
                # One read can hold a hundred thousand chunks, and a write need never wait.
                await asyncio.sleep(0)
                if isinstance(event, h11.Data):
                    await self._send(event)
                elif isinstance(event, h11.Response | h11.InformationalResponse):
                    kept = headers.to_visitor(event, preview.port, origin)
                    head = type(event)(
                        status_code=event.status_code, headers=kept, reason=event.reason
                    )
                    if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                        await self._switch(head, guest, tunnel)
                        return
                    if (
                        event.status_code >= HTTPStatus.OK
                        or self._http.their_http_version == b"1.1"
                    ):
                        await self._send(head)
                elif event is h11.NEED_DATA:
                    guest.receive_data(await tunnel.read())
                else:
                    raise h11.RemoteProtocolError("no answer")
            await self._send(h11.EndOfMessage())
        except h11.ProtocolError:
            raise errors.AbortedError(
                f"the server on port {preview.port} in the sandbox gave no valid HTTP/1.1 answer; "
                "for TLS or another protocol, use `skerry port-forward`"
            ) from None

    async def _switch(self, head: h11.Event, guest: h11.Connection, tunnel: Tunnel) -> None:
        self._is_websocket = True
        await tunnel.write(self._http.trailing_data[0])
        await self._send(head)
        await self._write(guest.trailing_data[0])
        while data := await tunnel.read():
            await self._write(data)

    async def _watch(self, preview: Preview) -> NoReturn:
        """A stream must not outlast its link. An outage of the database ends it too."""
        while True:
            await asyncio.sleep(min(max(_seconds_left(preview), 0.1), RECHECK_SECONDS))
            # Shielded, because a query that is cancelled costs the pool its connection.
            if not await asyncio.shield(
                in_background(previews.is_live(self._database, preview.id))
            ):
                raise _no_such_link()

    async def _refuse(self, status: HTTPStatus, message: str) -> None:
        if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            await self._say(status, f"skerry: {message}\n", [])
        elif self._http.our_state not in (h11.DONE, h11.MUST_CLOSE):
            # Half of an answer must not pass for all of it.
            reset_on_close(self._writer.get_extra_info("socket"))
            raise ConnectionAbortedError

    async def _say(self, status: HTTPStatus, text: str, more: headers.Headers) -> None:
        """An answer of Skerry's own. It is plain text, as it may quote a guest."""
        body = text.encode()
        fields = [
            (b"Content-Type", b"text/plain; charset=utf-8"),
            (b"Content-Length", b"%d" % len(body)),
            (b"X-Content-Type-Options", b"nosniff"),
            (b"Cache-Control", b"no-store"),
            (b"Connection", b"close"),
            *more,
        ]
        await self._send(h11.Response(status_code=status, headers=fields, reason=status.phrase))
        await self._send(h11.Data(b"" if self._is_head else body))
        await self._send(h11.EndOfMessage())

    async def _part(self) -> None:
        """Closing on unread bytes resets the connection, which can destroy the answer in flight."""
        if self._writer.can_write_eof():
            self._writer.write_eof()
        async with asyncio.timeout(_LINGER_SECONDS):
            while await self._reader.read(_CHUNK_BYTES):
                pass

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(_CHUNK_BYTES))
        return event

    async def _send(self, event: h11.Event) -> None:
        await self._write(self._http.send(event) or b"")

    async def _write(self, data: bytes) -> None:
        if data:
            self._writer.write(data)
            await self._writer.drain()


def _seconds_left(preview: Preview) -> float:
    return (preview.expire_time - datetime.now(UTC)).total_seconds()


def _no_such_link() -> errors.PermissionDeniedError:
    return errors.PermissionDeniedError(
        "this link has expired, was revoked, or is wrong; `skerry preview` prints a new one",
        "PREVIEW_TOKEN_INVALID",
    )
