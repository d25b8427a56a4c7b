"""Certificates for the names that the gateway terminates, under a short-lived intermediate.

The intermediate is kept on disk, so that a node which restarts while the credential service is
away can go on terminating TLS until it expires.
"""

import asyncio
import json
import logging
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography import x509

from skerry.errors import SkerryError
from skerry.internal.v1.credential_pb2 import IssueIntermediateRequest
from skerry_common import certificates, expiry, files, hostnames
from skerry_common.calling import call
from skerry_common.certificates import Issuer
from skerry_gateway.leases import PEER

if TYPE_CHECKING:
    from skerry.internal.v1.credential_pb2_grpc import LeaseServiceAsyncStub

_RENEW_SECONDS = 3600
_RETRY_SECONDS = 0.2
_MAX_CACHED = 512

_log = logging.getLogger(__name__)


class Certificates:
    def __init__(self, credential: "LeaseServiceAsyncStub", path: Path) -> None:
        # Set once the credential service has answered this process.
        self.confirmed = asyncio.Event()
        self.root = ""
        self._credential = credential
        self._path = path
        self._issuer: Issuer | None = None
        self._leaf_key = certificates.new_key()
        self.context = lru_cache(_MAX_CACHED)(self._make_context)
        # Only a cache, so whatever else is there is passed over.
        with suppress(OSError, ValueError, TypeError, AttributeError):
            self._issuer = Issuer.from_pem(*json.loads(path.read_bytes()))
        expiry.report("egress", lambda: self._issuer.pem if self._issuer else "")
        expiry.report("egress_root", lambda: self.root)

    async def keep_renewed(self) -> None:
        complaint = ""
        while True:
            try:
                await self._renew()
            except SkerryError as error:
                if str(error) != complaint:
                    _log.warning("cannot renew the intermediate authority: %s", error)
                complaint = str(error)
            else:
                complaint = ""
            await asyncio.sleep(_RETRY_SECONDS if complaint else _RENEW_SECONDS)

    async def _renew(self) -> None:
        key = certificates.new_key()
        request = IssueIntermediateRequest(public_key=certificates.public_pem(key))
        answer = await call(self._credential.IssueIntermediate, request, peer=PEER)
        parts = answer.certificate, certificates.private_pem(key)
        self._issuer, self.root = Issuer.from_pem(*parts), answer.root
        self.context.cache_clear()
        self.confirmed.set()
        with suppress(OSError):
            files.write_atomically(self._path, json.dumps(parts).encode())

    def _make_context(self, host: str) -> ssl.SSLContext:
        if self._issuer is None:
            raise ConnectionAbortedError("there is no intermediate authority yet")
        address = hostnames.as_address(host)
        leaf = self._issuer.sign_leaf(
            x509.IPAddress(address) if address else x509.DNSName(host), self._leaf_key.public_key()
        )
        context = certificates.server_context(
            leaf + self._issuer.pem + certificates.private_pem(self._leaf_key)
        )
        context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        context.num_tickets = 0
        context.set_alpn_protocols(["h2", "http/1.1"])
        return context
