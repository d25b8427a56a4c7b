"""Makes the guest's programs trust the authority under which the gateway terminates TLS."""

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
    for path in (_OWN, _BUNDLE):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    _OWN.write_bytes(certificate)
    for bundle in (_BUNDLE, *_OTHER_BUNDLES):
        if bundle.exists() and certificate not in bundle.read_bytes():
            with bundle.open("ab") as file:
                file.write(b"\n" + certificate)
