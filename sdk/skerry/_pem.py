"""Reads certificates, however they were saved."""

import base64
import re
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from skerry import config
from skerry.errors import InvalidArgumentError

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")


def read_file(path: Path, setting: str = "") -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        subject = f"{setting} names {path}, which" if setting else path
        raise InvalidArgumentError(f"{subject} cannot be read: {error.strerror}") from None


def read_certificates(path: Path, setting: str) -> bytes:
    """Takes PEM, or the DER that Windows exports, and returns plain PEM."""
    if pem := _plain(read_file(path, setting)):
        return pem
    raise InvalidArgumentError(f"{setting} names {path}, which holds no certificates in PEM or DER")


@lru_cache(8)
def _plain(data: bytes) -> bytes | None:
    with suppress(ValueError, ssl.SSLError):
        bodies = _CERTIFICATE.findall(config.decode(data, "replace"))
        pem = "".join(map(ssl.DER_cert_to_PEM_cert, [*map(base64.b64decode, bodies)] or [data]))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        return pem.encode()
    return None
