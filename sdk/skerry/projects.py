"""Projects, their limits and usage. One is named `ORGANISATION/NAME`, `NAME`, or by its id."""

import builtins
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, Self, TypedDict, Unpack

from skerry._deriving import blocking
from skerry._messages import as_list, build
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError, quoted
from skerry.v1 import project_pb2 as pb
from skerry.v1 import usage_pb2


@dataclass(frozen=True)
class Quota:
    """None is no limit."""

    sandboxes: int | None = None
    vcpus: int | None = None
    memory_mib: int | None = None
    storage_mib: int | None = None
    requests_per_second: int | None = None


@dataclass(frozen=True)
class Rules:
    allow: str | Sequence[str] = ()
    deny: str | Sequence[str] = ()


class Limits(TypedDict, total=False):
    """What can be set of a project. None lifts a quota, a default or a ceiling."""

    sandboxes: int | None
    vcpus: int | None
    memory_mib: int | None
    storage_mib: int | None
    requests_per_second: int | None
    egress_default: Rules | None
    egress_ceiling: Rules | None
    internal_ranges: str | Iterable[str] | None


@dataclass(frozen=True)
class Project:
    """`protos/skerry/v1/project.proto` describes each field."""

    id: str
    name: str
    organisation: str
    quota: Quota
    used: Quota
    egress_default: Rules | None
    egress_ceiling: Rules | None
    internal_ranges: list[str]
    create_time: datetime

    @classmethod
    def from_message(cls, message: pb.Project) -> Self:
        def quota(given: pb.Quota) -> Quota:
            return Quota(**{field.name: value for field, value in given.ListFields()})

        def rules(name: Any) -> Rules | None:
            given = getattr(message, name)
            return Rules([*given.allow], [*given.deny]) if message.HasField(name) else None

        return cls(
            id=message.id,
            name=message.name,
            organisation=message.organisation,
            quota=quota(message.quota),
            used=quota(message.used),
            egress_default=rules("egress_default"),
            egress_ceiling=rules("egress_ceiling"),
            internal_ranges=[*message.internal_ranges],
            create_time=message.create_time.ToDatetime(UTC),
        )


@dataclass(frozen=True)
class Usage:
    """`protos/skerry/v1/usage.proto` describes each field."""

    project: str
    project_id: str
    sandbox_hours: float
    vcpu_hours: float
    memory_gib_hours: float
    storage_gib_hours: float


class AsyncProjects:
    def __init__(self, transport: Transport) -> None:
        self._call = transport.call_repeating
        self._pages = transport.pages

    async def create(self, name: str, **limits: Unpack[Limits]) -> Project:
        """For operators. Returns a project with no keys."""
        organisation, _, name = name.rpartition("/")
        project, _ = _to_message(limits, name=name, organisation=organisation)
        request = pb.CreateProjectRequest(project=project, request_id=str(uuid.uuid4()))
        return Project.from_message(await self._call("CreateProject", request))

    async def get(self, project: str = "current") -> Project:
        """Returns it with how much of its quota it has taken."""
        request = build(pb.GetProjectRequest, project=project)
        return Project.from_message(await self._call("GetProject", request))

    async def list(self, *, organisation: str | None = None) -> builtins.list[Project]:
        """Returns the caller's own, to an admin its organisation's, and to an operator all."""
        request = build(pb.ListProjectsRequest, organisation=organisation)
        found = await self._pages("ListProjects", request, "projects")
        return [Project.from_message(each) for each in found]

    async def update(self, project: str, **limits: Unpack[Limits]) -> Project:
        """Changes what is given. An admin can change `egress_default`, and an operator anything."""
        message, paths = _to_message(limits, id=project)
        request = pb.UpdateProjectRequest(project=message, request_id=str(uuid.uuid4()))
        request.update_mask.paths.extend(paths)
        return Project.from_message(await self._call("UpdateProject", request))

    async def delete(self, project: str) -> None:
        """For operators. It revokes the project's keys, and is refused unless that is empty."""
        request = build(pb.DeleteProjectRequest, project=project, request_id=str(uuid.uuid4()))
        await self._call("DeleteProject", request)

    async def usage(
        self,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        project: str | None = None,
    ) -> builtins.list[Usage]:
        """Returns resource hours by project. The default period is this month so far, in UTC."""
        request = build(
            usage_pb2.ListUsageRequest,
            start_time=since and since.astimezone(UTC),
            end_time=until and until.astimezone(UTC),
            project=project,
        )
        found = await self._pages("ListUsage", request, "usage")
        return [Usage(*(getattr(each, field.name) for field in fields(Usage))) for each in found]


class Projects:
    def __init__(self, inner: AsyncProjects) -> None:
        self._inner = inner

    create = blocking(AsyncProjects.create)
    get = blocking(AsyncProjects.get)
    list = blocking(AsyncProjects.list)
    update = blocking(AsyncProjects.update)
    delete = blocking(AsyncProjects.delete)
    usage = blocking(AsyncProjects.usage)


def _to_message(limits: Limits, **naming: str) -> tuple[pb.Project, list[str]]:
    """Returns it with the paths of what is given."""
    values: dict[str, Any] = dict(limits)
    if unknown := sorted(values.keys() - Limits.__annotations__):
        choices = ", ".join(Limits.__annotations__)
        raise InvalidArgumentError(f"a project has no {quoted(unknown[0])}; choose from {choices}")
    quota = {each.name: values.pop(each.name) for each in fields(Quota) if each.name in values}
    paths = [*values, *(f"quota.{name}" for name in quota)]
    ranges = as_list(values.pop("internal_ranges", None))
    for name, given in values.items():
        if isinstance(given, Rules):
            values[name] = build(pb.Rules, allow=as_list(given.allow), deny=as_list(given.deny))
    values |= {"quota": build(pb.Quota, **quota), "internal_ranges": ranges}
    return build(pb.Project, **naming, **values), paths
