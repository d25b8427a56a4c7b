"""The operator's certificate for E2B's hosts, and its key."""

import base64
import re

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from skerry import config
from skerry.errors import InvalidArgumentError
from skerry_common.settings import Settings
from skerry_stack.roots import read_certificates, read_file

_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END", re.DOTALL)


def read(settings: Settings) -> bytes | None:
    """Both in plain PEM, or nothing where there is to be no TLS."""
    path, key_path = settings.e2b_tls_certificate, settings.e2b_tls_key
    if not (settings.e2b_tls_listen or path or key_path):
        return None
    if not (settings.e2b_tls_listen and path):
        raise InvalidArgumentError("for TLS, set both e2b_tls_listen and e2b_tls_certificate")
    chain, key_path = read_certificates("e2b_tls_certificate", path), key_path or path
    data = read_file("e2b_tls_key", key_path)
    try:
        found = _KEY.search(config.decode(data, "replace"))
        key = serialization.load_der_private_key(
            base64.b64decode(found[1]) if found else data, None
        )
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InvalidArgumentError(
            f"{key_path} holds no private key without a password; set e2b_tls_key to one"
        ) from None
    if x509.load_pem_x509_certificate(chain).public_key() != key.public_key():
        raise InvalidArgumentError(
            f"the key in {key_path} is not that of the first certificate in {path}"
        )
    return chain + key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
