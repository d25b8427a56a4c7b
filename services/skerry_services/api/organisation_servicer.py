import grpc
from google.protobuf.empty_pb2 import Empty

from skerry.errors import AlreadyExistsError, InvalidArgumentError
from skerry.v1 import organisation_pb2 as pb
from skerry.v1 import organisation_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.validation import check_name, check_request_id
from skerry_services.api.auth import bearer
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import keys, organisations, receipts
from skerry_store.database import Database


def register(parts: Parts, server: grpc.aio.Server) -> None:
    servicer = OrganisationServicer(parts.database)
    organisation_pb2_grpc.add_OrganisationServiceServicer_to_server(servicer, server)


class OrganisationServicer(organisation_pb2_grpc.OrganisationServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def CreateOrganisation(
        self, request: pb.CreateOrganisationRequest, context: Context
    ) -> pb.Organisation:
        name = request.organisation.name
        check_tenant_name(name, organisations.ID_PREFIX)
        check_request_id(request.request_id)
        async with self._database.transaction() as transaction:
            subject = ("create organisation", name)
            is_new = await receipts.claim(transaction, *subject, request_id=request.request_id)
            if is_new and not await organisations.insert(transaction, name):
                raise AlreadyExistsError(
                    f"an organisation is already named {name!r}; choose another name", "NAME_TAKEN"
                )
            return await organisations.find(transaction, bearer(), name)

    async def GetOrganisation(
        self, request: pb.GetOrganisationRequest, context: Context
    ) -> pb.Organisation:
        return await organisations.find(self._database, bearer(), request.organisation)

    async def ListOrganisations(
        self, request: pb.ListOrganisationsRequest, context: Context
    ) -> pb.ListOrganisationsResponse:
        page = Page(request.page_size, request.page_token, "organisations", r"[\w.-]+")
        found = await organisations.page(self._database, bearer(), page.after, page.fetch)
        items, token = page.cut(found, lambda item: item.name)
        return pb.ListOrganisationsResponse(organisations=items, next_page_token=token)

    async def DeleteOrganisation(
        self, request: pb.DeleteOrganisationRequest, context: Context
    ) -> Empty:
        check_given("organisation", request.organisation)
        check_request_id(request.request_id)
        async with self._database.transaction() as transaction:
            await keys.take_turn(transaction)
            subject = ("delete organisation", request.organisation)
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                found = await organisations.find(transaction, bearer(), request.organisation)
                await organisations.mark_deleted(transaction, found)
        return Empty()


def check_tenant_name(name: str, id_prefix: str) -> None:
    check_name(name, id_prefix)
    if name == organisations.CURRENT:
        raise InvalidArgumentError(f"name cannot be {name}, which stands for the caller's own")


def check_given(field: str, reference: str) -> None:
    """An empty variable in a script must not come to mean the caller's own."""
    if not reference:
        raise InvalidArgumentError(f"{field} is empty; name one, or give `{organisations.CURRENT}`")
