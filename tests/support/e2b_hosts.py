"""What an operator has for E2B's hosts: a wildcard record and a wildcard certificate."""

from tests.support import world
from tests.support.internet import RESOLVER

DOMAIN = "sandboxes.test"
_WITH_RESOLVER = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'


def settings(internet, folder):
    internet.names[f"*.{DOMAIN}"] = "127.0.0.1"
    certificate, key, address = folder / "hosts.pem", folder / "hosts.key", world.free_address()
    for path, text in zip((certificate, key), internet.authority.sign(f"*.{DOMAIN}"), strict=True):
        path.write_text(text)
    return {
        "e2b_tls_listen": address,
        "e2b_tls_certificate": certificate,
        "e2b_tls_key": key,
        "e2b_domain": f"{DOMAIN}:{address.partition(':')[2]}",
    }


def resolving(folder, *argv):
    """The command, in a mount namespace of its own where names are the sealed world's."""
    (folder / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
    return ["unshare", "--mount", "sh", "-c", _WITH_RESOLVER, folder / "resolv.conf", *argv]
