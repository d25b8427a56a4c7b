"""Connections to upstreams: resolved here, vetted, and made directly or through a proxy."""

import asyncio
import base64
import os
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Address
from itertools import filterfalse
from urllib.parse import unquote, urlsplit

import h11

from skerry.errors import FailedPreconditionError
from skerry_gateway import limits
from skerry_gateway.addresses import Addresses
from skerry_gateway.policy import Destination, closed_address, denied_address
from skerry_gateway.refusal import Refusal, UpstreamError
from skerry_gateway.resolver import Resolver
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.streams import SocketStream, Stream, TlsStream

_MAX_ADDRESSES_TRIED = 3


@dataclass(frozen=True)
class Line:
    """An open connection to an upstream."""

    stream: Stream
    destination: Destination
    # What it is connected to, or through a proxy what it may be.
    addresses: tuple[IPv4Address, ...]
    # Set if the stream ends at the proxy, which takes plain HTTP with these headers.
    proxy_headers: list[tuple[bytes, bytes]] | None = None
    # Those of its addresses that it may reach only while its project is granted them.
    inward: tuple[IPv4Address, ...] = ()

    def is_denied(self, sandbox: Sandbox) -> bool:
        port = self.destination.port
        is_ruled_out = any(sandbox.policy.denies_address(each, port) for each in self.addresses)
        return is_ruled_out or not all(map(sandbox.is_granted, self.inward))

    def suits(self, destination: Destination, dialer: "Dialer") -> bool:
        """Whether a line that was opened under one rule may serve another for the same place."""
        is_stricter = destination.is_public_only and not self.destination.is_public_only
        return not is_stricter or all(map(dialer.addresses.is_public, self.addresses))


class Dialer:
    def __init__(
        self, resolver: Resolver, addresses: Addresses, proxy: str | None, authorities: str
    ) -> None:
        """`authorities` is PEM that is trusted beside the system's roots."""
        self.resolver = resolver
        self.addresses = addresses
        self._proxy = urlsplit(proxy) if proxy else None
        self._proxy_headers = []
        if self._proxy and self._proxy.username is not None:
            login = unquote(f"{self._proxy.username}:{self._proxy.password or ''}").encode()
            self._proxy_headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))]
        self._http1 = _client_context(authorities, ["http/1.1"])
        self._http2 = _client_context(authorities, ["h2", "http/1.1"])

    async def resolve(
        self, sandbox: Sandbox, name: str, port: int | None, public_only: bool
    ) -> list[IPv4Address]:
        """The name's addresses that may be contacted. If it has only others, that is a refusal."""
        found = await self.resolver.addresses(name)
        if self.resolver.is_blind:
            return found
        refusals = {each: self._vet(sandbox, each, port, public_only) for each in found}
        usable = [address for address, refusal in refusals.items() if refusal is None]
        # A proxy resolves the name again, and may choose any of them.
        if refusal := (self._proxy or not usable) and next(filter(None, refusals.values()), None):
            raise refusal
        return usable

    async def dial(self, sandbox: Sandbox, to: Destination, *, plain_http: bool = False) -> Line:
        if to.address is None:
            addresses = await self.resolve(sandbox, to.name, to.port, to.is_public_only)
        elif refusal := self._vet(sandbox, to.address, to.port, to.is_public_only):
            raise refusal
        else:
            addresses = [to.address]
        if not addresses:
            raise UpstreamError("the name has no IPv4 address")
        if len(sandbox.share.streams) >= limits.MAX_SOCKETS:
            raise Refusal(503, "the sandbox has too many connections open", retry_seconds=1)
        is_stand_in = self.resolver.is_blind and to.address is None
        if self._proxy and (is_stand_in or not all(map(self.addresses.is_internal, addresses))):
            line = await self._dial_proxy(sandbox, to, addresses, plain_http)
        else:
            line = await self._dial_directly(sandbox, to, addresses)
        listed = () if is_stand_in else filter(self.addresses.is_internal, line.addresses)
        return replace(line, inward=tuple(filterfalse(self.addresses.is_public, listed)))

    async def secure(self, stream: Stream, host: str, *, offer_http2: bool = False) -> TlsStream:
        try:
            async with asyncio.timeout(limits.OPENING_SECONDS):
                context = self._http2 if offer_http2 else self._http1
                return await TlsStream(stream, context, host).handshake()
        except ssl.SSLCertVerificationError as error:
            raise UpstreamError(
                f"its certificate is not valid ({error.verify_message.rstrip('.')})",
                "If it has an authority of its own, the operator can add that to egress_ca_file.",
            ) from None
        except OSError:
            raise UpstreamError(
                "its TLS handshake failed",
                f"If it wants a client certificate, use the rule: --allow tls://{host}",
            ) from None

    def _vet(
        self, sandbox: Sandbox, address: IPv4Address, port: int | None, public_only: bool
    ) -> Refusal | None:
        if rule := sandbox.policy.denies_address(address, port):
            return denied_address(address, rule)
        public_only = public_only or not sandbox.is_granted(address)
        is_open = self.addresses.is_open(address, public_only=public_only)
        return None if is_open else closed_address(address)

    async def _dial_directly(
        self, sandbox: Sandbox, to: Destination, addresses: list[IPv4Address]
    ) -> Line:
        for address in addresses[:_MAX_ADDRESSES_TRIED]:
            try:
                stream = await _connect(sandbox, socket.AF_INET, (str(address), to.port))
            except OSError as error:
                cause = os.strerror(error.errno).lower() if error.errno else "no answer"
            else:
                return Line(stream, to, (address,))
        raise UpstreamError(f"it could not be reached ({cause})")

    async def _dial_proxy(
        self, sandbox: Sandbox, to: Destination, addresses: list[IPv4Address], plain_http: bool
    ) -> Line:
        assert self._proxy is not None
        host, uses_tls = self._proxy.hostname or "", self._proxy.scheme == "https"
        port, stream = self._proxy.port or (443 if uses_tls else 80), None
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                host, port, family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
            stream = await _connect(sandbox, found[0][0], (str(found[0][4][0]), port))
            proxy = await self.secure(stream, host) if uses_tls else stream
            # Proxies commonly allow CONNECT to port 443 alone.
            if plain_http and to.address is None:
                return Line(proxy, to, tuple(addresses), self._proxy_headers)
            async with asyncio.timeout(limits.OPENING_SECONDS):
                await self._ask_for_tunnel(proxy, f"{to.address or to.name}:{to.port}")
            return Line(proxy, to, tuple(addresses))
        except BaseException as error:
            if stream:
                stream.abort()
            if not isinstance(error, OSError | h11.ProtocolError | UpstreamError):
                raise
            cause = error.detail if isinstance(error, UpstreamError) else "it does not answer"
            raise UpstreamError(
                f"the operator's proxy failed: {cause}", "The operator can check egress_proxy."
            ) from None

    async def _ask_for_tunnel(self, proxy: Stream, target: str) -> None:
        http = h11.Connection(h11.CLIENT)
        headers = [(b"Host", target.encode()), *self._proxy_headers]
        await proxy.write(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
        while not isinstance(answer := http.next_event(), h11.Response):
            if answer is h11.NEED_DATA:
                http.receive_data(await proxy.read())
        if not 200 <= answer.status_code < 300:
            raise UpstreamError(f"it answered {answer.status_code}")
        proxy.unread(http.trailing_data[0])


async def _connect(sandbox: Sandbox, family: int, address: tuple[str, int]) -> SocketStream:
    stream = SocketStream(socket.socket(family), sandbox.share)
    try:
        with suppress(BlockingIOError):
            stream.socket.connect(address)
        async with asyncio.timeout(limits.CONNECT_SECONDS):
            await stream.until_writable()
        if number := stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(number, os.strerror(number))
    except BaseException:
        stream.close()
        raise
    return stream


def _client_context(authorities: str, protocols: list[str]) -> ssl.SSLContext:
    """The system's roots are OpenSSL's defaults, which SSL_CERT_FILE and SSL_CERT_DIR replace."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_default_verify_paths()
    try:
        if authorities:
            context.load_verify_locations(cadata=authorities)
    except ssl.SSLError:
        raise FailedPreconditionError("egress_ca_file holds a broken certificate") from None
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.hostname_checks_common_name = False
    context.set_alpn_protocols(protocols)
    return context
