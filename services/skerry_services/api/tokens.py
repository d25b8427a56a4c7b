"""Access tokens. Each says what it opens, and is signed, so none is stored."""

import base64
import hashlib
import hmac
import json
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from skerry.internal.v1.credential_pb2 import GetTokenKeyRequest
from skerry.v1.access_pb2 import RedeemSignatureRequest
from skerry_common.calling import call

if TYPE_CHECKING:
    from skerry.internal.v1.credential_pb2_grpc import CredentialServiceAsyncStub


class Kind(StrEnum):
    SANDBOX = auto()
    PORTS = auto()
    VOLUME = auto()
    UPLOAD = auto()
    READ = auto()
    WRITE = auto()


@dataclass(frozen=True)
class Grant:
    # The id of a sandbox, a volume or a project.
    subject: str
    kind: Kind
    # Of the key that made it, and that it ends with.
    key_id: str
    # In seconds since 1970, or 0 for never.
    expiry: int = 0
    # An upload's alias, or a file's path.
    name: str = ""
    user: str = ""


class TokenKey:
    """It is asked for on first use, so calls with an API key do without the credential service."""

    def __init__(self, credential: "CredentialServiceAsyncStub") -> None:
        self._credential = credential
        self._key = b""

    async def get(self) -> bytes:
        if not self._key:
            method, request = self._credential.GetTokenKey, GetTokenKeyRequest()
            self._key = (await call(method, request, peer="the credential service")).key
        return self._key


def sign(key: bytes, grant: Grant) -> str:
    details = [grant.expiry, grant.name, grant.user]
    text = f"{grant.subject}.{grant.kind}.{grant.key_id}"
    if any(details):
        text += "." + base64.urlsafe_b64encode(json.dumps(details).encode()).decode().rstrip("=")
    return f"{text}.{_seal(key, text)}"


def read(key: bytes, token: str) -> Grant | None:
    text, _, seal = token.rpartition(".")
    if not hmac.compare_digest(seal.encode(), _seal(key, text).encode()):
        return None
    try:
        subject, kind, key_id, *details = text.split(".", 3)
        rest = json.loads(base64.urlsafe_b64decode(f"{details[0]}==")) if details else ()
        grant = Grant(subject, Kind(kind), key_id, *rest)
    except (ValueError, TypeError):
        return None
    # A newer replica may have signed a restriction that this one does not know.
    return grant if sign(key, grant) == token else None


def is_signed_for(
    key: bytes, sandbox_id: str, key_id: str, request: RedeemSignatureRequest
) -> bool:
    parts = [request.path, "write" if request.write else "read", request.user]
    parts.append(sign(key, Grant(sandbox_id, Kind.SANDBOX, key_id)))
    if request.HasField("expire_time"):
        parts.append(str(request.expire_time.seconds))
    return hmac.compare_digest(hashlib.sha256(":".join(parts).encode()).digest(), request.signature)


def _seal(key: bytes, text: str) -> str:
    return hmac.digest(key, text.encode(), "sha256").hex()
