"""Lookups that leave the node. Each is built from an allowed name, never a guest's bytes."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.rdata
import dns.resolver
from dns.rdatatype import RdataType

from skerry_common import hostnames
from skerry_common.settings import PROXY_RESOLVES, split_resolver
from skerry_gateway.refusal import UpstreamError

_LOOKUP_SECONDS = 8
_MAX_CACHED = 10_000
_MAX_CACHE_SECONDS = 300
_MAX_ADDRESSES = 16
_STAND_INS = IPv4Network("198.18.0.0/15")


class NoSuchNameError(UpstreamError):
    def __init__(self) -> None:
        super().__init__("the name does not exist")


class Resolver:
    def __init__(self, setting: Sequence[str]) -> None:
        # Where only the company's proxy can resolve, guests get stand-ins that are never dialled.
        self.is_blind = PROXY_RESOLVES in setting
        self._servers = [
            dns.nameserver.Do53Nameserver(*split_resolver(each))
            for each in setting
            if each != PROXY_RESOLVES
        ]
        self._cache: dict[str, tuple[float, list[IPv4Address]]] = {}

    async def addresses(self, name: str) -> list[IPv4Address]:
        if self.is_blind:
            digest = int.from_bytes(hashlib.sha256(name.encode()).digest())
            return [_STAND_INS[digest % _STAND_INS.num_addresses]]
        expiry, addresses = self._cache.get(name, (0, []))
        if time.monotonic() < expiry:
            return addresses
        if not self._servers and (addresses := _from_hosts_file(name)):
            return addresses
        records, seconds = await self.records(name, RdataType.A)
        addresses = [IPv4Address(record.to_text()) for record in records[:_MAX_ADDRESSES]]
        self._cache.pop(name, None)
        self._cache[name] = time.monotonic() + min(seconds, _MAX_CACHE_SECONDS), addresses
        if len(self._cache) > _MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        return addresses

    async def records(self, name: str, kind: RdataType) -> tuple[list[dns.rdata.Rdata], float]:
        """Returns them with the seconds for which they hold."""
        if self.is_blind:
            return [], 0
        try:
            # The machine's own settings are read each time, as they change with its network.
            resolver = dns.asyncresolver.Resolver(configure=not self._servers)
            if self._servers:
                resolver.nameservers = self._servers
            answer = await resolver.resolve(
                dns.name.from_text(name), kind, raise_on_no_answer=False, lifetime=_LOOKUP_SECONDS
            )
        except dns.resolver.NXDOMAIN:
            raise NoSuchNameError from None
        except (dns.exception.DNSException, OSError):
            raise UpstreamError(
                "the name could not be resolved", "The operator can check egress_resolver."
            ) from None
        return list(answer.rrset or ()), answer.expiration - time.time() if answer.rrset else 0


def _from_hosts_file(name: str) -> list[IPv4Address]:
    found = []
    with suppress(OSError):
        for line in Path("/etc/hosts").read_text(errors="replace").lower().splitlines():
            words = line.partition("#")[0].split()
            if name in words[1:] and (address := hostnames.as_address(words[0])):
                found.append(address)
    return found
