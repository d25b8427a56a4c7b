"""What the API's servicers and listeners are made from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from skerry_common.serving import Service
from skerry_services.api.controller import Controller
from skerry_services.api.intents import Intents
from skerry_services.api.relay import Relay
from skerry_services.api.tokens import TokenKey
from skerry_store.database import Database

if TYPE_CHECKING:
    from skerry.internal.v1.credential_pb2_grpc import CredentialServiceAsyncStub


@dataclass
class Parts:
    service: Service
    database: Database
    controller: Controller
    intents: Intents
    relay: Relay
    token_key: TokenKey
    credential: "CredentialServiceAsyncStub"
    # For what is built on the public API: it calls here, with its caller's key.
    own_address: str = ""
