"""The authorities by which the gateway verifies upstreams, beyond the system's own.

The gateway runs as a user of its own, so it is given copies of the files that name them.
"""

import base64
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path

from skerry import config
from skerry.errors import InvalidArgumentError
from skerry_common.settings import Settings

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----")


def gather(settings: Settings) -> dict[str, bytes]:
    """By the variable that is to name each copy: its content, in plain PEM."""
    system = os.environ.get("SSL_CERT_FILE")
    sources = {
        "SSL_CERT_FILE": ("SSL_CERT_FILE", system and Path(system)),
        "SKERRY_EGRESS_CA_FILE": ("egress_ca_file", settings.egress_ca_file),
    }
    return {
        variable: read_certificates(name, path)
        for variable, (name, path) in sources.items()
        if path
    }


def read_file(setting: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidArgumentError(
            f"{setting} names {path}, which cannot be read: {error.strerror}"
        ) from None


def read_certificates(setting: str, path: Path) -> bytes:
    """Takes PEM however it was saved, or the DER that Windows exports."""
    data = read_file(setting, path)
    text = config.decode(data, "replace")
    with suppress(ValueError, ssl.SSLError):
        found = [base64.b64decode(body) for body in _CERTIFICATE.findall(text)] or [data]
        pem = "".join(map(ssl.DER_cert_to_PEM_cert, found))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        return pem.encode()
    raise InvalidArgumentError(f"{setting} names {path}, which holds no certificates in PEM or DER")
