import asyncio
import time

import grpc

from skerry import limits
from skerry.errors import InvalidArgumentError, UnauthenticatedError
from skerry.v1 import access_pb2 as pb
from skerry.v1 import access_pb2_grpc
from skerry.v1.sandbox_pb2 import Ingress
from skerry_common import ids
from skerry_common.interceptor import Context
from skerry_common.validation import check_text
from skerry_services.api import auth, requests, timing, tokens
from skerry_services.api.builds import uploading
from skerry_services.api.parts import Parts
from skerry_services.api.tokens import Grant, Kind
from skerry_store import routes, volumes

_MAX_TOKENS_TRIED = 10_000
_TRIED_AT_ONCE = 100
_REDEEMED_SECONDS = 60


def register(parts: Parts, server: grpc.aio.Server) -> None:
    access_pb2_grpc.add_AccessServiceServicer_to_server(AccessServicer(parts), server)


class AccessServicer(access_pb2_grpc.AccessServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._key = parts.token_key

    async def CreateAccessToken(
        self, request: pb.CreateAccessTokenRequest, context: Context
    ) -> pb.AccessToken:
        if not (opens := request.WhichOneof("opens")):
            raise InvalidArgumentError("give one of sandbox, ports, volume and upload")
        kind, named, project_id = Kind(opens), getattr(request, opens), auth.caller().project_id
        seconds = timing.whole_seconds("ttl", request.ttl)
        expiry = int(time.time()) + seconds if request.HasField("ttl") else 0
        if kind == Kind.UPLOAD:
            uploading.check_alias(named)
            subject = project_id
        elif kind == Kind.VOLUME:
            subject = (await volumes.find(self._database, project_id, named)).id
        else:
            subject = (await requests.find_sandbox(self._database, named)).id
        grant = Grant(subject, kind, auth.key_id(), expiry, named if kind == Kind.UPLOAD else "")
        return pb.AccessToken(token=tokens.sign(await self._key.get(), grant))

    async def RedeemSignature(
        self, request: pb.RedeemSignatureRequest, context: Context
    ) -> pb.AccessToken:
        check_text("path", request.path, limits.MAX_PATH_LENGTH)
        check_text("user", request.user, limits.MAX_USER_LENGTH)
        key = await self._key.get()
        if not (signer := await self._signer(key, request)):
            raise UnauthenticatedError("the signature is not valid here", "SIGNATURE_INVALID")
        now = int(time.time())
        if request.HasField("expire_time") and request.expire_time.seconds < now:
            raise UnauthenticatedError("the signature has expired", "SIGNATURE_EXPIRED")
        kind = Kind.WRITE if request.write else Kind.READ
        id, key_id = signer
        grant = Grant(id, kind, key_id, now + _REDEEMED_SECONDS, request.path, request.user)
        return pb.AccessToken(token=tokens.sign(key, grant))

    async def GetIngress(self, request: pb.GetIngressRequest, context: Context) -> Ingress:
        await auth.admit(self._database, request)
        return Ingress(
            **(await requests.find_sandbox(self._database, request.sandbox)).spec.ingress
        )

    async def _signer(
        self, key: bytes, request: pb.RedeemSignatureRequest
    ) -> tuple[str, str] | None:
        """The ids of the sandbox and the key whose token has signed."""
        # With a colon in the user, the signed text could be parted in another way than was meant.
        if ":" in request.user or len(request.signature) != 32:
            return None
        if request.sandbox and not ids.has_form(ids.SANDBOX_PREFIX, request.sandbox):
            return None
        candidates = await routes.token_makers(self._database, request.sandbox, _MAX_TOKENS_TRIED)
        for tried, candidate in enumerate(candidates, start=1):
            if tokens.is_signed_for(key, *candidate, request):
                return candidate
            if tried % _TRIED_AT_ONCE == 0:
                await asyncio.sleep(0)
        return None
