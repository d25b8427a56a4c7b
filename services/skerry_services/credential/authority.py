"""The internal authority, by which the machines of an installation know each other."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509

from skerry import config
from skerry._pem import read_file
from skerry.errors import DataLossError
from skerry_common import certificates, expiry, ids, renewal, tls
from skerry_common.certificates import Issuer, PublicKey
from skerry_store import join_tokens

FILE = "authority"

_LIFETIME = timedelta(days=7305)


@dataclass(frozen=True)
class Authority:
    issuer: Issuer

    @classmethod
    def new(cls) -> Self:
        return cls(Issuer.new_root(f"Skerry internal {ids.new('root')}", _LIFETIME, depth=0))

    @classmethod
    def read(cls, path: Path) -> Self:
        text = config.decode(read_file(path), "replace")
        try:
            return cls(Issuer.from_pem(text, text))
        except (ValueError, TypeError):
            raise DataLossError(f"{path} is damaged; restore it from a backup") from None

    def serialize(self) -> bytes:
        return (self.issuer.pem + certificates.private_pem(self.issuer.key)).encode()

    @property
    def end(self) -> datetime:
        return self.issuer.certificate.not_valid_after_utc

    @property
    def first_join_token_id(self) -> str:
        """That token is made with no database at hand, and this service never sees it."""
        return ids.derived(join_tokens.ID_PREFIX, self.issuer.pem)

    def sign(
        self, name: str, key: PublicKey, record_id: str = "", end: datetime | None = None
    ) -> str:
        return self.issuer.sign_leaf(
            x509.DNSName(name), key, is_client=True, common_name=record_id, end=end
        )

    def mint(self, name: str, record_id: str = "", end: datetime | None = None) -> tls.Identity:
        """With a key of its own."""
        key = certificates.new_key()
        certificate = self.sign(name, key.public_key(), record_id, end)
        return tls.Identity(self.issuer.pem, certificate, certificates.private_pem(key))

    def own(self, seconds: int) -> tls.Own:
        """The credential service's certificate."""
        identity, due = self.mint(tls.CREDENTIAL, end=after(seconds)), -math.inf

        def current() -> tls.Identity:
            nonlocal identity, due
            if renewal.now() >= due:
                identity = self.mint(tls.CREDENTIAL, end=after(seconds))
                due = renewal.now() + seconds * renewal.RENEWED_AFTER
            return identity

        expiry.report("internal", lambda: current().certificate)
        expiry.report("internal_root", lambda: self.issuer.pem)
        return current


def after(seconds: float) -> datetime:
    """Rounded up, as a certificate counts whole seconds."""
    return datetime.fromtimestamp(math.ceil(datetime.now(UTC).timestamp() + seconds), UTC)
