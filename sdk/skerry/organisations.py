"""Organisations: the installation's tenants. Only an operator creates or deletes one."""

import builtins
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from skerry._deriving import blocking
from skerry._messages import build
from skerry._transport import Transport
from skerry.v1 import organisation_pb2 as pb


@dataclass(frozen=True)
class Organisation:
    id: str
    name: str
    create_time: datetime

    @classmethod
    def from_message(cls, message: pb.Organisation) -> Self:
        return cls(message.id, message.name, message.create_time.ToDatetime(UTC))


class AsyncOrganisations:
    def __init__(self, transport: Transport) -> None:
        self._call = transport.call_repeating
        self._pages = transport.pages

    async def create(self, name: str) -> Organisation:
        """Returns an organisation with no projects."""
        request = pb.CreateOrganisationRequest(
            organisation=build(pb.Organisation, name=name), request_id=str(uuid.uuid4())
        )
        return Organisation.from_message(await self._call("CreateOrganisation", request))

    async def get(self, organisation: str = "current") -> Organisation:
        """Finds one by its id or its name."""
        request = build(pb.GetOrganisationRequest, organisation=organisation)
        return Organisation.from_message(await self._call("GetOrganisation", request))

    async def list(self) -> builtins.list[Organisation]:
        """Returns the caller's own, or to an operator all."""
        request = pb.ListOrganisationsRequest()
        found = await self._pages("ListOrganisations", request, "organisations")
        return [Organisation.from_message(each) for each in found]

    async def delete(self, organisation: str) -> None:
        """Destroys its secrets. It is refused while there are projects in it."""
        request = build(pb.DeleteOrganisationRequest, organisation=organisation)
        request.request_id = str(uuid.uuid4())
        await self._call("DeleteOrganisation", request)


class Organisations:
    def __init__(self, inner: AsyncOrganisations) -> None:
        self._inner = inner

    create = blocking(AsyncOrganisations.create)
    get = blocking(AsyncOrganisations.get)
    list = blocking(AsyncOrganisations.list)
    delete = blocking(AsyncOrganisations.delete)
