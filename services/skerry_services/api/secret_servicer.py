import grpc
from google.protobuf.empty_pb2 import Empty

from skerry.errors import InvalidArgumentError, NotFoundError
from skerry.internal.v1 import credential_pb2
from skerry.v1 import secret_pb2 as pb
from skerry.v1 import secret_pb2_grpc
from skerry.v1.audit_pb2 import AuditRecord
from skerry.v1.role_pb2 import ROLE_ADMIN
from skerry_common.calling import call
from skerry_common.interceptor import Context
from skerry_common.validation import check_request_id
from skerry_services.api import requests, roles
from skerry_services.api.auth import bearer, caller
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import audit, receipts, secrets
from skerry_store.secrets import Place, Scope


def register(parts: Parts, server: grpc.aio.Server) -> None:
    secret_pb2_grpc.add_SecretServiceServicer_to_server(SecretServicer(parts), server)


class SecretServicer(secret_pb2_grpc.SecretServiceServicer):
    """Only setting a secret needs the master key, and so the credential service."""

    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._intents = parts.intents
        self._credential = parts.credential

    async def SetSecret(self, request: pb.SetSecretRequest, context: Context) -> pb.Secret:
        check_request_id(request.request_id)
        asked = request.secret
        requests.check_labels(asked.labels)
        place = await self._place_to_change(asked.name, asked.scope, asked.sandbox)
        asked.name, asked.scope, asked.sandbox = place.name, place.scope, place.sandbox_id or ""
        secret = await call(
            self._credential.SetSecret,
            credential_pb2.SetSecretRequest(request=request, **vars(caller())),
            peer="the credential service",
        )
        if place.sandbox_id:
            await self._intents.apply_egress(place.sandbox_id)
        return secret

    async def GetSecret(self, request: pb.GetSecretRequest, context: Context) -> pb.Secret:
        place = await self._place(request.secret, request.scope, request.sandbox)
        if found := await secrets.find_by_id_or_name(self._database, place):
            return found.to_message()
        raise _missing(place)

    async def ListSecrets(
        self, request: pb.ListSecretsRequest, context: Context
    ) -> pb.ListSecretsResponse:
        page = Page(request.page_size, request.page_token, ("secrets", caller().project_id))
        found = await secrets.page(self._database, caller(), page.after, page.fetch)
        items, token = page.cut([each.to_message() for each in found], lambda item: item.id)
        return pb.ListSecretsResponse(secrets=items, next_page_token=token)

    async def DeleteSecret(self, request: pb.DeleteSecretRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        place = await self._place_to_change(request.name, request.scope, request.sandbox)
        async with self._database.transaction() as transaction:
            subject = ("delete", caller().project_id, repr(place))
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                if not await secrets.delete(transaction, place):
                    raise _missing(place)
                record = AuditRecord(
                    kind=AuditRecord.KIND_SECRET_DELETE,
                    sandbox=place.sandbox_id or "",
                    secret=place.name,
                    detail=f"from the {place.scope_name}",
                    key=caller().key_id,
                )
                await audit.append_change(
                    transaction, place.organisation_id, place.project_id, record
                )
        return Empty()

    async def _place_to_change(self, name: str, scope: int, sandbox: str) -> Place:
        if scope == Scope.SCOPE_ORGANISATION:
            roles.check(bearer().role, ROLE_ADMIN, "a change to the organisation's secrets")
        return await self._place(name, scope, sandbox)

    async def _place(self, name: str, scope: int, sandbox: str) -> Place:
        if scope not in Scope.values():
            raise InvalidArgumentError(f"scope cannot be {scope}; leave it out for the project")
        if scope and bool(sandbox) != (scope == Scope.SCOPE_SANDBOX):
            raise InvalidArgumentError(
                "scope and sandbox disagree; name a sandbox with its own scope, and only then"
            )
        name = requests.secret_name(name)
        id = (await requests.find_sandbox(self._database, sandbox)).id if sandbox else ""
        return Place.of(caller(), scope, id, name)


def _missing(place: Place) -> NotFoundError:
    return NotFoundError(
        f"the {place.scope_name} has no secret named {place.name}; "
        "`skerry secret ls` lists the ones that exist, with their scopes",
        "SECRET_NOT_FOUND",
    )
