"""Who is who in mutual TLS between machines.

A certificate's one DNS name says what its holder is. The names never resolve: a caller dials an
address and demands the name. Its common name is the id of the record that it depends on, if any.

A token is a long-lived certificate with its key, which only the credential service honours. A join
token is traded for a node's two tokens, and any other for short-lived certificates.
"""

import base64
import json
import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeAlias

import grpc
from cryptography import x509
from cryptography.x509.oid import NameOID

from skerry import config
from skerry._pem import read_file
from skerry.errors import InvalidArgumentError, UnavailableError
from skerry_common import formats
from skerry_common.certificates import Issuer
from skerry_common.settings import LOCAL_NODE as LOCAL_NODE
from skerry_common.settings import split_address

API = "api.skerry.internal"
CONTROLLER = "controller.skerry.internal"
CREDENTIAL = "credential.skerry.internal"
JOIN = "join.skerry.internal"
TOKEN_PREFIX = re.compile(r"skt([0-9]{1,9})_")

_MAX_TOKEN_BYTES = 64 << 10
# Two for each node, and their successors.
_CACHED_PEERS = 8192


def node_name(node: str) -> str:
    return f"{node}.node.skerry.internal"


def gateway_name(node: str) -> str:
    return f"{node}.gateway.skerry.internal"


def token_name(name: str) -> str:
    """That of a token which is traded for certificates with this name."""
    return f"{name}.token"


@dataclass(frozen=True)
class Holder:
    """What a certificate says."""

    name: str
    record_id: str
    # In seconds since 1970.
    expiry: float

    def node(self, naming: Callable[[str], str]) -> str:
        """The node that `naming` gives this name, or nothing."""
        node = self.name.removesuffix(naming(""))
        return "" if node in (self.name, LOCAL_NODE) else node


@lru_cache(_CACHED_PEERS)
def holder_of(pem: bytes) -> Holder:
    certificate = x509.load_pem_x509_certificate(pem)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    (name,) = names.get_values_for_type(x509.DNSName)
    (common,) = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return Holder(name, str(common.value), certificate.not_valid_after_utc.timestamp())


def peer(context: "grpc.aio.ServicerContext[Any, Any]") -> Holder:
    """What the caller proved. On a Unix socket, that is nothing."""
    for pem in context.auth_context().get("x509_pem_cert", ()):
        holder = holder_of(pem)
        # TLS looks only when a connection begins.
        if holder.expiry < time.time():
            raise UnavailableError(
                f"the certificate of {holder.name} has expired; check the credential service",
                "CERTIFICATE_EXPIRED",
            )
        return holder
    return Holder("", "", 0)


def peer_name(context: "grpc.aio.ServicerContext[Any, Any]") -> str:
    return peer(context).name


@dataclass(frozen=True)
class Identity:
    authority: str
    certificate: str
    key: str = field(repr=False)
    # The node whose it is, or that a join token is for.
    node: str = ""
    # Where the control side is dialled.
    controller: Sequence[str] = ()
    credential: Sequence[str] = ()

    @classmethod
    @lru_cache(4)
    def parse(cls, line: str, source: str) -> Self:
        """`source` says where the line came from, as the line itself is secret."""
        # A mail program or a terminal may have folded it.
        packed = re.sub(r"\s", "", line)
        if prefix := TOKEN_PREFIX.match(packed):
            formats.TOKEN.check(int(prefix[1]), source)
            packed = packed[prefix.end() :]
        try:
            unpacker = zlib.decompressobj()
            text = unpacker.decompress(base64.urlsafe_b64decode(f"{packed}=="), _MAX_TOKEN_BYTES)
            identity = cls(**json.loads(text))
            x509.load_pem_x509_certificate(identity.authority.encode())
            Issuer.from_pem(identity.certificate, identity.key)
            for address in (*identity.controller, *identity.credential):
                split_address(address)
            if unpacker.eof and identity.holder.name:
                return identity
        except (ValueError, TypeError, AttributeError, zlib.error, x509.ExtensionNotFound):
            pass
        raise InvalidArgumentError(
            f"{source} is not a whole token; copy it again, or make one with `skerry node token`"
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(config.decode(read_file(path), "replace"), str(path))

    @property
    def line(self) -> str:
        packed = base64.urlsafe_b64encode(zlib.compress(json.dumps(asdict(self)).encode(), 9))
        return f"skt{formats.TOKEN.version}_" + packed.decode().rstrip("=")

    @property
    def holder(self) -> Holder:
        return holder_of(self.certificate.encode())

    def serialize(self) -> bytes:
        return f"{self.line}\n".encode()

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            self.authority.encode(), self.key.encode(), self.certificate.encode()
        )


# Returns the same object until the certificate is renewed.
Own: TypeAlias = Callable[[], Identity]


def server_credentials(own: Own, *, is_mutual: bool = True) -> grpc.ServerCredentials:
    """Each new connection is shown the certificate of that moment."""
    served = own()

    def configuration(identity: Identity) -> grpc.ServerCertificateConfiguration:
        pair = identity.key.encode(), identity.certificate.encode()
        return grpc.ssl_server_certificate_configuration(
            [pair], identity.authority.encode() or None
        )

    def fetch() -> Any:
        nonlocal served
        earlier, served = served, own()
        return None if served is earlier else configuration(served)

    return grpc.dynamic_ssl_server_credentials(configuration(served), fetch, is_mutual)
