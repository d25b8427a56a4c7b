"""What an operator has for E2B's hosts: a wildcard record and a wildcard certificate."""

import os
import subprocess
import sys
from pathlib import Path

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


def run_baseline(journey, packages, internet, folder):
    """Runs one of the journeys in `e2b_baseline.py`, with no package but the baseline's."""
    program = (sys.executable, "-S", "-P", Path(__file__).with_name("e2b_baseline.py"), journey)
    env = os.environ | {"PYTHONPATH": str(packages), "SSL_CERT_FILE": str(internet.ca_file)}
    result = subprocess.run(
        resolving(folder, *program), env=env, cwd=folder, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "2.21.1\n"), result.stderr[-4000:]
