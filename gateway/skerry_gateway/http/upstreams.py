"""The links to upstreams that one guest connection has open. No other connection ever uses them."""

import asyncio
from dataclasses import replace

from skerry_gateway.dialer import Dialer, Line
from skerry_gateway.http import http1, http2
from skerry_gateway.http.messages import Link
from skerry_gateway.policy import Destination, Opening, Speech
from skerry_gateway.refusal import Refusal
from skerry_gateway.sandbox import Sandbox

_MAX_IDLE = 8


class Upstreams:
    def __init__(self, sandbox: Sandbox, opening: Opening, dialer: Dialer, is_http2: bool) -> None:
        self._sandbox = sandbox
        self._opening = opening
        self._dialer = dialer
        self._uses_tls = opening.speech == Speech.TLS
        # An upstream is offered HTTP/2 only if the guest speaks it, and until it has declined.
        self._offers_http2 = is_http2
        self._lines: dict[Link, Line] = {}
        self._dialing = asyncio.Lock()

    def are_allowed(self) -> bool:
        sandbox = self._sandbox
        return all(
            sandbox.policy.still_reaches(self._opening, line.destination)
            and not line.is_denied(sandbox)
            for line in self._lines.values()
        )

    def suits(self, link: Link, to: Destination) -> bool:
        line = self._lines.get(link)
        return line is None or line.suits(to, self._dialer)

    async def acquire(self, to: Destination, *, fresh: bool = False) -> Link:
        link = None if fresh else self._find(to)
        if link is None and self._offers_http2 and not fresh:
            # One link may do for all the requests that are waiting.
            async with self._dialing:
                link = self._find(to) or (await self._open(to) if self._offers_http2 else None)
        link = link or await self._open(to)
        link.users += 1
        return link

    def release(self, link: Link) -> None:
        link.users -= 1
        if not link.users and (not link.has_room or len(self._lines) > _MAX_IDLE):
            self._drop(link)

    def close(self) -> None:
        for link in list(self._lines):
            self._drop(link)

    def _find(self, to: Destination) -> Link | None:
        for link, line in list(self._lines.items()):
            was = line.destination
            if not link.has_room:
                if not link.users:
                    self._drop(link)
            elif (was.name, was.address) == (to.name, to.address) and line.suits(to, self._dialer):
                return link
        return None

    def _drop(self, link: Link) -> None:
        if self._lines.pop(link, None):
            link.close()

    async def _open(self, to: Destination) -> Link:
        is_plain_http1 = not (self._uses_tls or self._offers_http2)
        line = await self._dialer.dial(self._sandbox, to, plain_http=is_plain_http1)
        if self._uses_tls:
            try:
                stream = await self._dialer.secure(
                    line.stream, to.host, offer_http2=self._offers_http2
                )
            except BaseException:
                line.stream.base.abort()
                raise
            line, self._offers_http2 = replace(line, stream=stream), stream.is_http2
        scheme = b"https" if self._uses_tls else b"http"
        link = http2.Link(line.stream, scheme) if self._offers_http2 else http1.Link(line)
        self._lines[link] = line
        # Until now, a change of policy had no way to find it.
        if line.is_denied(self._sandbox):
            self._drop(link)
            raise Refusal(403, "its address was denied while it was being dialled")
        return link
