"""The certificate authority by which a control side and its remote nodes know each other."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from skerry.errors import InvalidArgumentError, quoted
from skerry_common import files, tls
from skerry_common.layout import Layout
from skerry_common.settings import split_address

_LIFETIME = timedelta(days=3650)
# A new machine's clock may be behind.
_BACKDATING = timedelta(days=1)
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def issue(layout: Layout, name: str) -> tls.Identity:
    """Makes the authority too, the first time."""
    folder = layout.state("authority")
    root = tls.Identity.read(folder)
    if root is None:
        root = _create("Skerry internal authority", None)
        files.make_folder(folder, 0o700)
        files.write_atomically(folder / tls.IDENTITY_FILE, root.serialize(), durable=True)
    return _create(name, root)


def issue_for_node(layout: Layout, node: str, controller: str) -> tls.Identity:
    if not _NODE_NAME.fullmatch(node) or node == tls.LOCAL_NODE:
        raise InvalidArgumentError(
            f"a node cannot be named {quoted(node)}; use up to 63 lower-case letters, digits and "
            f"inner hyphens, other than {tls.LOCAL_NODE!r}"
        )
    return replace(issue(layout, tls.node_name(node)), node=node, controller=controller)


def read_node_identity(path: Path) -> tls.Identity:
    try:
        identity = tls.Identity(**json.loads(path.read_bytes()))
        for certificate in (identity.authority, identity.certificate):
            x509.load_pem_x509_certificate(certificate.encode())
        serialization.load_pem_private_key(identity.key.encode(), None)
        split_address(identity.controller)
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError):
        raise InvalidArgumentError(
            f"{path} is not a node's file; make one with `skerry node add` on the control side"
        ) from None
    return identity


def _create(name: str, issuer: tls.Identity | None) -> tls.Identity:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:64])])
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(not issuer, None if issuer else 0), critical=True)
    )
    if issuer:
        signer = serialization.load_pem_private_key(issuer.key.encode(), None)
        assert isinstance(signer, ec.EllipticCurvePrivateKey)
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        builder = (
            builder.issuer_name(x509.load_pem_x509_certificate(issuer.certificate.encode()).subject)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
    else:
        signer, builder = key, builder.issuer_name(subject)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(signer, hashes.SHA256()).public_bytes(pem).decode()
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return tls.Identity(
        issuer.certificate if issuer else certificate, certificate, private.decode()
    )
