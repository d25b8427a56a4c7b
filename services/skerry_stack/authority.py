"""The certificate authority by which a control side and its remote nodes know each other."""

import json
import re
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from cryptography import x509

from skerry.errors import InvalidArgumentError, quoted
from skerry_common import certificates, files, tls
from skerry_common.certificates import Issuer
from skerry_common.layout import Layout
from skerry_common.settings import split_address

_LIFETIME = timedelta(days=3650)
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def issue(layout: Layout, name: str) -> tls.Identity:
    """Makes the authority too, the first time."""
    folder = layout.state("authority")
    root = tls.Identity.read(folder)
    if root is None:
        made = Issuer.new_root("Skerry internal authority", _LIFETIME, depth=0)
        root = tls.Identity(made.pem, made.pem, certificates.private_pem(made.key))
        files.make_folder(folder, 0o700)
        files.write_atomically(folder / tls.IDENTITY_FILE, root.serialize(), durable=True)
    issuer, key = Issuer.from_pem(root.certificate, root.key), certificates.new_key()
    certificate = issuer.sign_leaf(x509.DNSName(name), key.public_key(), is_client=True)
    return tls.Identity(root.certificate, certificate, certificates.private_pem(key))


def issue_for_node(layout: Layout, node: str, controller: str, credential: str) -> tls.Identity:
    if not _NODE_NAME.fullmatch(node) or node == tls.LOCAL_NODE:
        raise InvalidArgumentError(
            f"a node cannot be named {quoted(node)}; use up to 63 lower-case letters, digits and "
            f"inner hyphens, other than {tls.LOCAL_NODE!r}"
        )
    gateway = issue(layout, tls.gateway_name(node))
    return replace(
        issue(layout, tls.node_name(node)),
        node=node,
        controller=controller,
        credential=credential,
        gateway_certificate=gateway.certificate,
        gateway_key=gateway.key,
    )


def read_node_identity(path: Path) -> tls.Identity:
    try:
        identity = tls.Identity(**json.loads(path.read_bytes()))
        x509.load_pem_x509_certificate(identity.authority.encode())
        for holder in (identity, identity.for_gateway()):
            Issuer.from_pem(holder.certificate, holder.key)
        for address in (identity.controller, identity.credential):
            split_address(address)
    except OSError as error:
        raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError):
        raise InvalidArgumentError(
            f"{path} is not a node's file; make one with `skerry node add` on the control side"
        ) from None
    return identity
