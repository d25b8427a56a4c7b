"""The operator's certificates for the public endpoints. Their files may be replaced at any time."""

import base64
import logging
import re
import ssl
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from skerry import config
from skerry._pem import read_certificates, read_file
from skerry.errors import InvalidArgumentError
from skerry_common import certificates, expiry, tls
from skerry_common.settings import Settings

_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END", re.DOTALL)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    # What the names of its two settings begin with.
    setting: str
    certificate: Path
    key: Path

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Nothing, where there is to be no TLS."""
        if path := settings.tls_certificate:
            return cls("tls", path, settings.tls_key or path)
        if settings.tls_key:
            raise InvalidArgumentError("tls_key is set; for TLS, set tls_certificate too")
        return None

    @classmethod
    def of_e2b(cls, settings: Settings) -> Self | None:
        path, key = settings.e2b_tls_certificate, settings.e2b_tls_key
        if settings.e2b_tls_listen and path:
            return cls("e2b_tls", path, key or path)
        if settings.e2b_tls_listen or path or key:
            raise InvalidArgumentError("for TLS, set both e2b_tls_listen and e2b_tls_certificate")
        return None

    def read(self) -> tls.Identity:
        chain = read_certificates(self.certificate, f"{self.setting}_certificate")
        return _pair(self, chain, read_file(self.key, f"{self.setting}_key"))

    def read_as_one(self) -> bytes:
        identity = self.read()
        return (identity.certificate + identity.key).encode()

    def watch(self) -> tls.Own:
        """Two files cannot change at once, so the last pair that was whole stays in use."""
        last, complaint = self.read(), ""

        def current() -> tls.Identity:
            nonlocal last, complaint
            try:
                last, complaint = self.read(), ""
            except InvalidArgumentError as error:
                if str(error) != complaint:
                    _log.warning("the earlier certificate stays in use: %s", error)
                complaint = str(error)
            return last

        expiry.report(self.setting, lambda: current().certificate)
        return current

    def server_context(self) -> ssl.SSLContext:
        current = self.watch()

        def choose(connection: ssl.SSLObject, name: object, context: object) -> None:
            connection.context = _context(current())

        first = current()
        context = certificates.server_context(first.certificate + first.key)
        context.sni_callback = choose
        return context

    def name_for(self, host: str) -> str:
        """What to demand of a server that has this certificate, and is dialled at `host`."""
        leaf = x509.load_pem_x509_certificate(self.read().certificate.encode())
        names = [
            str(name.value)
            for extension in leaf.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
            if isinstance(name, x509.DNSName | x509.IPAddress)
        ]
        if not names:
            raise InvalidArgumentError(f"the certificate in {self.certificate} names no host")
        exact = [name for name in names if "*" not in name]
        return host if host in names else [*exact, names[0].replace("*", "api")][0]


def server_context(settings: Settings) -> ssl.SSLContext | None:
    files = Files.of(settings)
    return files.server_context() if files else None


@lru_cache(4)
def _context(identity: tls.Identity) -> ssl.SSLContext:
    return certificates.server_context(identity.certificate + identity.key)


# Every handshake asks, and checking a key takes many times as long as one.
@lru_cache(4)
def _pair(files: Files, chain: bytes, data: bytes) -> tls.Identity:
    try:
        found = _KEY.search(config.decode(data, "replace"))
        key = serialization.load_der_private_key(
            base64.b64decode(found[1]) if found else data, None
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InvalidArgumentError(
            f"{files.key} holds no private key without a password; set {files.setting}_key to one"
        ) from None
    if x509.load_pem_x509_certificate(chain).public_key() != key.public_key():
        raise InvalidArgumentError(
            f"the key in {files.key} is not that of the first certificate in {files.certificate}"
        )
    return tls.Identity("", chain.decode(), certificates.private_pem(key))
