from collections.abc import Callable
from datetime import timedelta

from google.protobuf.empty_pb2 import Empty

from skerry.errors import InvalidArgumentError, PermissionDeniedError
from skerry.internal.v1 import credential_pb2 as pb
from skerry.internal.v1 import credential_pb2_grpc
from skerry.v1.secret_pb2 import Secret
from skerry_common import certificates, tls
from skerry_common.interceptor import Context
from skerry_services.credential import requests
from skerry_services.credential.leases import Leases
from skerry_services.credential.log import Log
from skerry_services.credential.vault import Vault
from skerry_store.keys import Caller
from skerry_store.secrets import Place

_INTERMEDIATE_LIFETIME = timedelta(days=1)


class CredentialServicer(credential_pb2_grpc.CredentialServiceServicer):
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    async def SetSecret(self, request: pb.SetSecretRequest, context: Context) -> Secret:
        caller = Caller(request.key_id, request.organisation_id, request.project_id)
        asked = request.request.secret
        secret = await self._vault.set(
            caller,
            Place.of(caller, asked.scope, asked.sandbox, asked.name),
            requests.to_binding(asked),
            requests.to_value(request.request.value),
            request.request.request_id,
            dict(asked.labels),
            create_only=request.request.create_only,
        )
        return secret.to_message()

    async def CopySecrets(self, request: pb.CopySecretsRequest, context: Context) -> Empty:
        caller = Caller(request.key_id, request.organisation_id, request.project_id)
        await self._vault.copy(caller, request.from_sandbox_id, request.to_sandbox_ids)
        return Empty()

    async def GetTokenKey(self, request: pb.GetTokenKeyRequest, context: Context) -> pb.TokenKey:
        return pb.TokenKey(key=self._vault.token_key)

    async def RotateMasterKey(
        self, request: pb.RotateMasterKeyRequest, context: Context
    ) -> pb.RotateMasterKeyResponse:
        return pb.RotateMasterKeyResponse(secrets=await self._vault.rotate())


class LeaseServicer(credential_pb2_grpc.LeaseServiceServicer):
    """`node_of` says whose gateway is calling, as befits the way in which it connected."""

    def __init__(
        self, vault: Vault, leases: Leases, log: Log, node_of: Callable[[Context], str]
    ) -> None:
        self._vault = vault
        self._leases = leases
        self._log = log
        self._node_of = node_of

    async def IssueIntermediate(
        self, request: pb.IssueIntermediateRequest, context: Context
    ) -> pb.Intermediate:
        try:
            key = certificates.read_public_pem(request.public_key)
        except ValueError:
            raise InvalidArgumentError("public_key is not an elliptic-curve key in PEM") from None
        root, name = self._vault.root, f"Skerry gateway {self._node_of(context)}"
        certificate = root.sign_intermediate(name, key, _INTERMEDIATE_LIFETIME)
        return pb.Intermediate(certificate=certificate, root=root.pem)

    async def RenewLease(self, request: pb.RenewLeaseRequest, context: Context) -> pb.Lease:
        return await self._leases.renew(
            self._node_of(context), list(request.sandbox_ids), request.held
        )

    async def TakeUse(self, request: pb.TakeUseRequest, context: Context) -> pb.TakeUseResponse:
        return await self._leases.take_use(
            self._node_of(context), request.sandbox_id, request.secret_ids
        )

    async def AppendAudit(self, request: pb.AppendAuditRequest, context: Context) -> Empty:
        await self._log.append(self._node_of(context), request.batch_id, request.records)
        return Empty()


def remote_node(context: Context) -> str:
    name = tls.peer_name(context)
    node = name.removesuffix(tls.gateway_name(""))
    if node in (name, tls.LOCAL_NODE):
        raise PermissionDeniedError("only a node's gateway may call this")
    return node


async def only_gateways(context: Context, method: str) -> None:
    remote_node(context)
