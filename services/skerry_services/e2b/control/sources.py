"""What a `templateID` stands for: a template, one that is yet to be built, or a snapshot."""

import asyncio
from contextlib import aclosing, suppress

from skerry.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    UnavailableError,
    quoted,
)
from skerry.v1 import checkpoint_pb2
from skerry.v1 import template_pb2 as pb
from skerry_services.e2b import limits
from skerry_services.e2b.control import names
from skerry_services.e2b.upstream import Api


async def template(api: Api, reference: str) -> pb.Template:
    request = pb.GetTemplateRequest(template=names.to_template(reference))
    try:
        found: pb.Template = await api.call_repeating("GetTemplate", request)
    except NotFoundError as error:
        if error.reason != "TEMPLATE_NOT_BUILT":
            raise
        await _build(api, names.split(reference)[0])
        found = await api.call_repeating("GetTemplate", request)
    return found


async def checkpoint_instead(api: Api, reference: str, missing: NotFoundError) -> str:
    """The id of the snapshot that has the name which no template has."""
    request = checkpoint_pb2.GetCheckpointRequest(checkpoint=names.to_checkpoint(reference))
    try:
        return str((await api.call_repeating("GetCheckpoint", request)).id)
    except NotFoundError:
        raise missing from None


async def is_template(api: Api, name: str) -> bool:
    """With any tag, or built in."""
    wanted = pb.ListTemplatesRequest(name=name, page_size=1)
    if names.is_base(name) or (await api.call_repeating("ListTemplates", wanted)).templates:
        return True
    try:
        return bool(await api.call_repeating("GetTemplate", pb.GetTemplateRequest(template=name)))
    except NotFoundError as error:
        return error.reason == "TEMPLATE_NOT_BUILT"


async def is_snapshot(api: Api, reference: str) -> bool:
    wanted = checkpoint_pb2.ListCheckpointsRequest(name=names.to_checkpoint(reference), page_size=1)
    return bool(wanted.name and (await api.call_repeating("ListCheckpoints", wanted)).checkpoints)


def taken(reference: str, kind: str) -> AlreadyExistsError:
    """E2B has one set of names for both, so one would hide the other, or be deleted for it."""
    return AlreadyExistsError(f"{quoted(reference)} names a {kind}; choose another name")


async def _build(api: Api, name: str) -> None:
    """An SDK shows nothing while it waits, so a long build's progress goes into an error."""
    build = await api.call("CreateBuild", pb.CreateBuildRequest(name=name))
    step, events = "its start", api.stream("WatchBuild", pb.WatchBuildRequest(build=build.id))
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.FIRST_USE_SECONDS), aclosing(events):
            async for event in events:
                titles = [line[4:] for line in event.log.splitlines() if line.startswith("==> ")]
                step = titles[-1][:80] if titles else step
                build = event.end if event.HasField("end") else build
    if build.state == pb.Build.STATE_RUNNING:
        raise UnavailableError(
            f"template {name} is being built for its first use, and is at {step}; follow that with "
            f"`skerry template logs {name}`, then try again",
            "TEMPLATE_BUILDING",
        )
    if build.state != pb.Build.STATE_SUCCEEDED:
        raise FailedPreconditionError(
            f"template {name} could not be built: {build.failure or 'it was cancelled'}; see "
            f"`skerry template logs {name}`"
        )
