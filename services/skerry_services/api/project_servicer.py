from collections.abc import Collection
from ipaddress import IPv4Network

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry import limits
from skerry.errors import AlreadyExistsError, InvalidArgumentError, quoted
from skerry.v1 import project_pb2 as pb
from skerry.v1 import project_pb2_grpc
from skerry.v1.role_pb2 import ROLE_OPERATOR
from skerry_common.interceptor import Context
from skerry_common.validation import check_range, check_request_id, check_size
from skerry_services.api import auditing, egress, requests, roles
from skerry_services.api.auth import bearer
from skerry_services.api.organisation_servicer import check_given, check_tenant_name
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import keys, organisations, projects, receipts, sandboxes
from skerry_store.database import Database

_QUOTAS = [f"quota.{name}" for name in pb.Quota.DESCRIPTOR.fields_by_name]
_CHANGEABLE = (*_QUOTAS, *projects.EGRESS)
_ENFORCED_BY_NODES = {"egress_ceiling", "internal_ranges"}
_MAX_QUOTA = 10**12
_MAX_RATE = 100_000


def register(parts: Parts, server: grpc.aio.Server) -> None:
    project_pb2_grpc.add_ProjectServiceServicer_to_server(ProjectServicer(parts), server)


class ProjectServicer(project_pb2_grpc.ProjectServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._controller = parts.controller
        self._intents = parts.intents
        self._profiles = parts.service.settings.egress_profiles

    async def CreateProject(self, request: pb.CreateProjectRequest, context: Context) -> pb.Project:
        asked = request.project
        check_tenant_name(asked.name, projects.ID_PREFIX)
        check_request_id(request.request_id)
        async with self._database.transaction() as transaction:
            await keys.take_turn(transaction)
            organisation = await organisations.find(transaction, bearer(), asked.organisation)
            name = f"{organisation.name}/{asked.name}"
            subject = ("create project", name)
            if not await receipts.claim(transaction, *subject, request_id=request.request_id):
                id = await projects.id_of(transaction, bearer(), name)
                return await projects.get(transaction, id)
            if not (new_id := await projects.insert(transaction, organisation.id, asked.name)):
                raise AlreadyExistsError(
                    f"a project is already named {name}; choose another name", "NAME_TAKEN"
                )
            await self._change(transaction, new_id, asked, _CHANGEABLE)
        auditing.also_for(new_id)
        return await projects.get(self._database, new_id)

    async def GetProject(self, request: pb.GetProjectRequest, context: Context) -> pb.Project:
        id = await projects.id_of(self._database, bearer(), request.project)
        return await projects.get(self._database, id)

    async def ListProjects(
        self, request: pb.ListProjectsRequest, context: Context
    ) -> pb.ListProjectsResponse:
        within = request.organisation
        page = Page(request.page_size, request.page_token, ("projects", within), r"[\w./-]+")
        if within:
            within = (await organisations.find(self._database, bearer(), within)).id
        found = await projects.page(self._database, bearer(), within, page.after, page.fetch)
        items, token = page.cut(found, lambda item: f"{item.organisation}/{item.name}")
        return pb.ListProjectsResponse(projects=items, next_page_token=token)

    async def UpdateProject(self, request: pb.UpdateProjectRequest, context: Context) -> pb.Project:
        check_given("project.id", request.project.id)
        check_request_id(request.request_id)
        id = await projects.id_of(self._database, bearer(), request.project.id)
        fields = _to_fields(request)
        if limited := sorted(fields - {"egress_default"}):
            roles.check(bearer().role, ROLE_OPERATOR, f"a change of {limited[0]}")
        auditing.also_for(id)
        concerns_nodes = bool(fields & _ENFORCED_BY_NODES)
        async with self._database.transaction() as transaction:
            if await receipts.claim(transaction, "update", id, request_id=request.request_id):
                if concerns_nodes:
                    await sandboxes.mark_bounds_changed(transaction, id)
                await self._change(transaction, id, request.project, fields)
        if concerns_nodes:
            await self._intents.apply_bounds(id)
        return await projects.get(self._database, id)

    async def DeleteProject(self, request: pb.DeleteProjectRequest, context: Context) -> Empty:
        check_given("project", request.project)
        check_request_id(request.request_id)
        async with self._database.transaction() as transaction:
            await keys.take_turn(transaction)
            subject = ("delete project", bearer().id, request.project)
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                id = await projects.id_of(transaction, bearer(), request.project)
                auditing.also_for(id)
                await projects.mark_deleted(transaction, id)
        await self._controller.collect_garbage()
        return Empty()

    async def _change(
        self, transaction: Database, id: str, asked: pb.Project, fields: Collection[str]
    ) -> None:
        given = {field.name: value for field, value in asked.quota.ListFields()}
        for name, value in given.items():
            bounds = (1, _MAX_RATE) if name == "requests_per_second" else (0, _MAX_QUOTA)
            check_range(f"quota.{name}", value, *bounds)
        names = (field.removeprefix("quota.") for field in fields if field in _QUOTAS)
        present = {field.name: value for field, value in asked.ListFields()}
        chosen: dict[str, object] = {
            name: requests.to_rules(present[name], self._profiles) if name in present else None
            for name in ("egress_default", "egress_ceiling")
            if name in fields
        }
        if "internal_ranges" in fields:
            chosen["internal_ranges"] = _to_ranges(asked.internal_ranges)
        await projects.mark_changed(transaction, id, {n: given.get(n) for n in names}, chosen)
        if chosen.get("egress_default"):
            now = await projects.get(transaction, id)
            if now.HasField("egress_ceiling"):
                egress.check_within(now.egress_default.allow, now.egress_ceiling.allow)


def _to_fields(request: pb.UpdateProjectRequest) -> set[str]:
    asked, fields = request.project, set(request.update_mask.paths)
    if not fields:
        fields = {field.name for field, _ in asked.ListFields()} - {"id", "quota"}
        fields |= {f"quota.{field.name}" for field, _ in asked.quota.ListFields()}
    elif "quota" in fields:
        fields = {*fields, *_QUOTAS} - {"quota"}
    choices = f"choose from {', '.join(_CHANGEABLE)}"
    if fixed := sorted(fields.difference(_CHANGEABLE)):
        raise InvalidArgumentError(f"{quoted(fixed[0])} cannot be changed; {choices}")
    if not fields:
        raise InvalidArgumentError(f"there is nothing to change; {choices}")
    return fields


def _to_ranges(texts: Collection[str]) -> list[str]:
    """Each text may be a list, with commas or spaces."""
    words = [word for text in texts for word in text.replace(",", " ").split()]
    check_size("internal_ranges", len(words), limits.MAX_RULES, "ranges")
    ranges = set()
    for word in words:
        try:
            ranges.add(IPv4Network(word))
        except ValueError:
            raise InvalidArgumentError(
                f"an internal range cannot be {quoted(word)}; give an IPv4 address, or a range "
                "with no bits set past its prefix, such as 10.20.0.0/16"
            ) from None
    return [str(each) for each in sorted(ranges)]
