"""Makes X.509 certificates, with all the extensions that strict verifiers demand."""

import os
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

_PEM = serialization.Encoding.PEM
# A new machine's clock may be behind.
BACKDATING = timedelta(days=1)
_MAX_COMMON_NAME_LENGTH = 64


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: PrivateKeyTypes) -> str:
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(_PEM, form, serialization.NoEncryption()).decode()


def public_pem(key: PrivateKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(_PEM, form).decode()


def read_public_pem(pem: str) -> PublicKey:
    key = serialization.load_pem_public_key(pem.encode())
    if not isinstance(key, PublicKey):
        raise ValueError("it is not an elliptic-curve key")
    return key


def read_private_pem(pem: str) -> PrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None)
    if not isinstance(key, PrivateKey):
        raise ValueError("it is not an elliptic-curve key")
    return key


def server_context(chain_and_key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # OpenSSL loads only from a path.
    with os.fdopen(os.memfd_create("chain"), "w") as file:
        file.write(chain_and_key)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


@dataclass(frozen=True)
class Issuer:
    """An authority. What it signs is returned in PEM."""

    certificate: x509.Certificate
    key: PrivateKey

    @classmethod
    def from_pem(cls, certificate: str, key: str) -> Self:
        return cls(x509.load_pem_x509_certificate(certificate.encode()), read_private_pem(key))

    @classmethod
    def new_root(cls, name: str, lifetime: timedelta, *, depth: int) -> Self:
        """`depth` is how many intermediates may stand under it."""
        key = new_key()
        builder = _begin(name, key.public_key(), datetime.now(UTC) + lifetime, depth)
        return cls(builder.issuer_name(_name(name)).sign(key, hashes.SHA256()), key)

    @property
    def pem(self) -> str:
        return self.certificate.public_bytes(_PEM).decode()

    def sign_intermediate(self, name: str, key: PublicKey, lifetime: timedelta) -> str:
        return self._sign(_begin(name, key, datetime.now(UTC) + lifetime, depth=0))

    def sign_leaf(
        self,
        name: x509.GeneralName,
        key: PublicKey,
        *,
        is_client: bool = False,
        common_name: str = "",
        end: datetime | None = None,
    ) -> str:
        """By default it lasts as long as this authority does."""
        end = end or self.certificate.not_valid_after_utc
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, *[ExtendedKeyUsageOID.CLIENT_AUTH] * is_client]
        return self._sign(
            _begin(common_name or str(name.value), key, end, depth=None)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder) -> str:
        identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        builder = builder.issuer_name(self.certificate.subject).add_extension(identifier, False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(_PEM).decode()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:_MAX_COMMON_NAME_LENGTH])])


def _begin(name: str, key: PublicKey, end: datetime, depth: int | None) -> x509.CertificateBuilder:
    is_authority = depth is not None
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        **dict.fromkeys(("content_commitment", "key_encipherment", "data_encipherment"), False),
        **dict.fromkeys(("key_agreement", "encipher_only", "decipher_only"), False),
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(min(datetime.now(UTC), end) - BACKDATING)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_authority, depth), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
