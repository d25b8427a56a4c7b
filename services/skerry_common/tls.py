"""Identities for mutual TLS between the control side and remote nodes.

A certificate's one DNS name says what its holder is. The names never resolve: a caller dials an
address and demands the name.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import grpc

API = "api.skerry.internal"
CONTROLLER = "controller.skerry.internal"
CREDENTIAL = "credential.skerry.internal"
IDENTITY_FILE = "identity.json"
# The e2b service's copy of the operator's certificate, with its key.
E2B_CHAIN_FILE = "chain.pem"
# The node that shares a machine with the control side. It needs no certificate.
LOCAL_NODE = "local"


def node_name(node: str) -> str:
    return f"{node}.node.skerry.internal"


def gateway_name(node: str) -> str:
    return f"{node}.gateway.skerry.internal"


def peer_name(context: "grpc.aio.ServicerContext[Any, Any]") -> str:
    """The name that the caller proved, or nothing."""
    names = list(context.auth_context().get("x509_subject_alternative_name", ()))
    return names[0].decode() if len(names) == 1 else ""


@dataclass(frozen=True)
class Identity:
    authority: str
    certificate: str
    key: str = field(repr=False)
    # Set in a node's identity: its name, and the addresses of the control side that it joins.
    node: str = ""
    controller: str = ""
    credential: str = ""
    # Its gateway reads hostile bytes, and so has a certificate that cannot speak for the node.
    gateway_certificate: str = ""
    gateway_key: str = field(default="", repr=False)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / IDENTITY_FILE
        return cls(**json.loads(path.read_bytes())) if path.exists() else None

    def for_node_services(self) -> Self:
        return replace(self, gateway_certificate="", gateway_key="")

    def for_gateway(self) -> Self:
        own = self.for_node_services()
        return replace(own, certificate=self.gateway_certificate, key=self.gateway_key)

    def serialize(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            self.authority.encode(), self.key.encode(), self.certificate.encode()
        )

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key.encode(), self.certificate.encode())],
            root_certificates=self.authority.encode(),
            require_client_auth=True,
        )
