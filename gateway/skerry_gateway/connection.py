"""One TCP connection from a guest: how it opens, and so where it goes."""

import asyncio
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address

from skerry_gateway import hello, limits, tunnel
from skerry_gateway.addresses import SINKHOLE
from skerry_gateway.certificates import Certificates
from skerry_gateway.dialer import Dialer, Line
from skerry_gateway.http import http1, http2
from skerry_gateway.http.exchange import Exchanges
from skerry_gateway.leases import Leases
from skerry_gateway.policy import Destination, Opening, Speech
from skerry_gateway.refusal import Refusal, UpstreamError
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.spool import Attempt
from skerry_gateway.streams import SocketStream, Stream, TlsStream

# After this long, a silent guest may be waiting for a server that speaks first.
_SILENCE_SECONDS = 0.1
_REQUEST_LINE = re.compile(rb"[A-Za-z_-]+ [!-~]+ HTTP/[12]")
_START_OF_REQUEST_LINE = re.compile(rb"[A-Za-z_-]+(?: [^ \r\n]*(?: |\Z)|\Z)")
_HTTP2_PREFACE = b"PRI * HTTP/2.0"


@dataclass(frozen=True)
class Commons:
    """What all connections use."""

    dialer: Dialer
    certificates: Certificates
    leases: Leases


class Connection:
    def __init__(self, commons: Commons, sandbox: Sandbox, guest: SocketStream) -> None:
        self._commons = commons
        self._sandbox = sandbox
        self._guest = guest
        self._line: Line | None = None

    async def serve(self, address: IPv4Address, port: int) -> None:
        """Closes the guest's stream if all went well. Otherwise the caller resets it."""
        addresses = self._commons.dialer.addresses
        is_public = addresses.is_public(address)
        is_internal = addresses.is_internal(address) and self._sandbox.is_granted(address)
        self._opening = Opening(
            *(address, port, is_public, is_public or is_internal),
            known_as=await self._names_of(address, port),
        )
        try:
            await self._route()
        except UpstreamError:
            pass  # It was recorded with its rule.
        except Refusal as refusal:
            await self._sandbox.record_deny(self._attempt(), refusal)
        finally:
            self._hang_up()

    async def _route(self) -> None:
        sandbox = self._sandbox
        direct = sandbox.policy.by_address(self._opening)
        if not direct or await self._guest_speaks_first(direct):
            await self._listen(is_allowed_anyway=direct is not None)
        if self._opening.name:
            await sandbox.wallet.until_settled()
        can_explain = self._opening.speech != Speech.OTHER
        if destination := self._tunnel_destination():
            try:
                return await self._tunnel(destination)
            except Refusal as refusal:
                # Its request will be refused for the same cause, with a page that gives it.
                if isinstance(refusal, UpstreamError) or sandbox.resets_refused or not can_explain:
                    raise
        elif not can_explain:
            raise self._unreadable()
        elif sandbox.resets_refused and self._opening.speech == Speech.TLS:
            sandbox.policy.judge_handshake(self._opening)
        self._hang_up()
        return await self._serve_http()

    async def _names_of(self, address: IPv4Address, port: int) -> tuple[str, ...]:
        """A guest may have had its answer from an earlier gateway, so exact names are tried too."""
        names = self._sandbox.names_of(address)
        if address != SINKHOLE:
            for name in set(self._sandbox.policy.exact_tcp_names(port)).difference(names):
                with suppress(UpstreamError):
                    if address in await self._commons.dialer.resolver.addresses(name):
                        names += (name,)
        return names

    async def _guest_speaks_first(self, direct: Destination) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE_SECONDS):
                await self._guest.until_spoken()
                return True
        line = await self._dial(direct)
        if not self._still_tunnels(line):
            raise ConnectionAbortedError
        spawn = self._sandbox.share.spawn
        waits = [spawn(stream.until_spoken()) for stream in (self._guest, line.stream.base)]
        try:
            with self._sandbox.only_while(lambda: self._still_tunnels(line)):
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        return bool(self._guest.ahead)

    async def _listen(self, *, is_allowed_anyway: bool) -> None:
        """Learns what the guest speaks, and leaves all of it to be read again."""
        data, greeting = b"", hello.Hello()
        with suppress(TimeoutError, hello.MalformedHelloError):
            async with asyncio.timeout(limits.OPENING_SECONDS):
                data = await self._guest.read()
                # Where the address is enough, a guess must not spoil some other protocol.
                if (_REQUEST_LINE if is_allowed_anyway else _START_OF_REQUEST_LINE).match(data):
                    self._opening = replace(self._opening, speech=Speech.HTTP)
                while hello.begins_like_tls(data):
                    if (name := greeting.server_name(data)) is not None:
                        self._opening = replace(self._opening, speech=Speech.TLS, name=name)
                        break
                    if not (more := await self._guest.read()):
                        break
                    data += more
        self._guest.unread(data)

    def _tunnel_destination(self) -> Destination | None:
        opening, sandbox = self._opening, self._sandbox
        # Plain HTTP names its host anew in each request, so any of them may be to a secret's.
        has_secret = opening.speech == Speech.HTTP and bool(sandbox.wallet.names)
        if opening.name:
            has_rule = sandbox.header_rules.host_for(opening.name) is not None
            has_secret = has_rule or sandbox.wallet.concerns(opening.name, opening.port)
        return sandbox.policy.tunnel(opening, has_secret)

    def _still_tunnels(self, line: Line) -> bool:
        """A secret that was attached since does not close a tunnel, which is still allowed."""
        now = self._sandbox.policy.tunnel(self._opening, has_secret=False)
        if now is None or line.is_denied(self._sandbox):
            return False
        if now.address:
            return now.address in line.addresses
        # One that went to an address of the guest's choosing cannot go on under a rule for a name.
        was = line.destination
        return not was.address and was.name == now.name and line.suits(now, self._commons.dialer)

    async def _tunnel(self, destination: Destination) -> None:
        line = self._line
        if line is None or line.destination != destination:
            self._hang_up()
            line = await self._dial(destination)
        if self._still_tunnels(line):
            with self._sandbox.only_while(lambda: self._still_tunnels(line)):
                await tunnel.join(self._guest, line.stream)
            line.stream.base.close()
            self._guest.close()

    async def _dial(self, destination: Destination) -> Line:
        attempt = self._attempt(destination.name)
        try:
            self._line = await self._commons.dialer.dial(self._sandbox, destination)
        except UpstreamError as error:
            await self._sandbox.record_allow(attempt, destination.rule, error.detail)
            raise
        await self._sandbox.record_allow(attempt, destination.rule)
        return self._line

    async def _serve_http(self) -> None:
        stream: Stream = self._guest
        is_http2 = self._guest.ahead.startswith(_HTTP2_PREFACE)
        if self._opening.speech == Speech.TLS:
            stream = await self._terminate()
            is_http2 = stream.is_http2
        exchanges = Exchanges(
            self._sandbox, self._opening, self._commons.dialer, self._commons.leases, is_http2
        )
        with exchanges.open():
            await (http2.serve if is_http2 else http1.serve)(stream, exchanges)
        self._guest.close()

    async def _terminate(self) -> TlsStream:
        host = self._attempt().host
        try:
            async with asyncio.timeout(limits.OPENING_SECONDS):
                context = self._commons.certificates.context(host)
                return await TlsStream(self._guest, context, None).handshake()
        except OSError as error:
            reason = getattr(error, "reason", "") if isinstance(error, ssl.SSLError) else ""
            cause = f" ({reason.lower().replace('_', ' ')})" if reason else ""
            raise Refusal(
                403,
                f"the client ended the TLS handshake{cause}; if it pins certificates, it needs "
                f"the rule tls://{host}",
            ) from None

    def _unreadable(self) -> Refusal:
        if self._opening.address == SINKHOLE:
            return Refusal(403, "the name that it looked up was refused")
        refusal = self._sandbox.policy.refusal(self._opening)
        if self._opening.is_open and not refusal.rule:
            port = self._opening.port
            refusal.detail += f"; what is neither HTTP nor TLS needs the rule tcp://NAME:{port}"
        return refusal

    def _attempt(self, name: str = "") -> Attempt:
        opening = self._opening
        protocol = "tls" if opening.speech == Speech.TLS else "tcp"
        return Attempt(protocol, opening.name or name or str(opening.address), opening.port)

    def _hang_up(self) -> None:
        if self._line:
            self._line.stream.base.abort()
            self._line = None
