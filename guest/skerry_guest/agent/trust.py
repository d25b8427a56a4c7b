"""Makes the guest's programs trust the authority under which the gateway terminates TLS."""

from contextlib import suppress
from pathlib import Path

# update-ca-certificates rebuilds the bundle from this folder, among others.
_OWN = Path("/usr/local/share/ca-certificates/skerry.crt")
_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")
_OTHER_BUNDLES = (Path("/etc/ssl/cert.pem"), Path("/etc/pki/tls/certs/ca-bundle.crt"))

# For the runtimes and libraries that bring roots of their own.
ENV = {
    "SSL_CERT_FILE": str(_BUNDLE),
    "REQUESTS_CA_BUNDLE": str(_BUNDLE),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(_BUNDLE),
    "NODE_EXTRA_CA_CERTS": str(_OWN),
}


def install(certificate: bytes) -> None:
    """An image may have anything at these paths, and must boot all the same."""
    others = [bundle for bundle in _OTHER_BUNDLES if bundle.is_file()]
    with suppress(OSError):
        _OWN.parent.mkdir(parents=True, exist_ok=True)
        _OWN.write_bytes(certificate)
    with suppress(OSError):
        if not _BUNDLE.exists():
            _BUNDLE.parent.mkdir(parents=True, exist_ok=True)
            # The variables name this file, so it needs the roots that the image has elsewhere.
            _BUNDLE.write_bytes(others[0].read_bytes() if others else b"")
    for bundle in (_BUNDLE, *others):
        with suppress(OSError):
            if certificate not in bundle.read_bytes():
                with bundle.open("ab") as file:
                    file.write(b"\n" + certificate)
