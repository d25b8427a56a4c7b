from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, timedelta

from google.protobuf.empty_pb2 import Empty

from skerry.errors import FailedPreconditionError
from skerry.internal.v1 import credential_pb2 as pb
from skerry.internal.v1 import credential_pb2_grpc, enrolment_pb2, enrolment_pb2_grpc
from skerry.v1.cluster_pb2 import RotateMasterKeyRequest, RotateMasterKeyResponse
from skerry.v1.secret_pb2 import Secret
from skerry_common import tls
from skerry_common.interceptor import Context
from skerry_services.credential import requests
from skerry_services.credential.authority import Authority
from skerry_services.credential.enrolment import Enrolment
from skerry_services.credential.leases import Leases
from skerry_services.credential.log import Log
from skerry_services.credential.vault import Vault
from skerry_store.keys import Caller
from skerry_store.secrets import Place

_INTERMEDIATE_LIFETIME = timedelta(days=1)


class CredentialServicer(credential_pb2_grpc.CredentialServiceServicer):
    def __init__(self, vault: Vault, authority: Authority | None) -> None:
        self._vault = vault
        self._authority = authority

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
        self, request: RotateMasterKeyRequest, context: Context
    ) -> RotateMasterKeyResponse:
        count = await self._vault.rotate(request.key_fingerprint, request.request_id)
        return RotateMasterKeyResponse(secret_count=count)

    async def IssueJoinToken(
        self, request: pb.IssueJoinTokenRequest, context: Context
    ) -> pb.IssueJoinTokenResponse:
        if self._authority is None:
            raise FailedPreconditionError(
                "the control side takes no remote nodes; set controller_listen, and restart it"
            )
        token = replace(
            self._authority.mint(tls.JOIN, request.id, request.expire_time.ToDatetime(UTC)),
            node=request.node,
            controller=list(request.controller),
            credential=list(request.credential),
        )
        return pb.IssueJoinTokenResponse(token=token.line)


class EnrolmentServicer(enrolment_pb2_grpc.EnrolmentServiceServicer):
    def __init__(self, enrolment: Enrolment) -> None:
        self._enrolment = enrolment

    async def Enrol(
        self, request: enrolment_pb2.EnrolRequest, context: Context
    ) -> enrolment_pb2.EnrolResponse:
        return await self._enrolment.enrol(tls.peer(context).record_id, request)

    async def IssueCertificate(
        self, request: enrolment_pb2.IssueCertificateRequest, context: Context
    ) -> enrolment_pb2.Certificate:
        return self._enrolment.issue(tls.peer(context), request.public_key)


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
        key = requests.to_public_key(request.public_key)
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
    return tls.peer(context).node(tls.gateway_name)
