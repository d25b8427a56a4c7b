"""Templates and their tags. A template's id is its name, and E2B's builds are its versions."""

import uuid
from collections import defaultdict

from aiohttp import web

from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.limits import DEFAULT_PAGE_SIZE
from skerry.v1 import checkpoint_pb2
from skerry.v1 import template_pb2 as pb
from skerry_services.e2b import wire
from skerry_services.e2b.control import names, sources
from skerry_services.e2b.control.builds import STATUSES
from skerry_services.e2b.control.describing import ENVD_VERSION
from skerry_services.e2b.upstream import Api, with_key
from skerry_services.e2b.wire import Json, Model

routes = web.RouteTableDef()


class Tagging(Model):
    target: str
    tags: list[str]


class Untagging(Model):
    name: str
    tags: list[str]


class BuildFilter(wire.Page):
    statuses: str = ""
    tags: str = ""


@routes.get("/templates/aliases/{template:.+}")
async def find_alias(request: web.Request) -> web.Response:
    api, reference = with_key(request), request.match_info["template"]
    name, tag = names.split(reference)
    is_built_in = False
    try:
        if tag and not names.is_base(reference):
            await _version(api, reference)
        else:
            await _versions(api, reference)
    except NotFoundError as error:
        is_built_in = names.is_base(reference) or error.reason == "TEMPLATE_NOT_BUILT"
        if not is_built_in:
            name = await sources.checkpoint_instead(api, reference, error)
    return web.json_response({"templateID": name, "public": is_built_in})


@routes.post("/templates/tags")
async def assign_tags(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Tagging)
    version = await _version(api, asked.target)
    for tag in asked.tags:
        wanted = pb.TagTemplateRequest(template=version.id, tag=names.swap_tag(tag))
        await api.call_repeating("TagTemplate", wanted)
    assigned = {"buildID": names.to_uuid(version.build), "tags": asked.tags}
    return web.json_response(assigned, status=201)


@routes.delete("/templates/tags")
async def remove_tags(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Untagging)
    versions = await _versions(api, asked.name)
    present = {tag for version in versions for tag in version.tags}
    for tag in present.intersection(map(names.swap_tag, asked.tags)):
        await _delete(api, f"{versions[0].name}:{tag}")
    return wire.done()


@routes.get("/templates/{template}/tags")
async def list_tags(request: web.Request) -> web.Response:
    versions = await _versions(with_key(request), request.match_info["template"])
    return web.json_response(
        [
            {"tag": tag, "buildID": names.to_uuid(each.build), "createdAt": _created(each)}
            for each in versions
            for tag in map(names.swap_tag, each.tags)
        ]
    )


@routes.get("/v2/templates")
async def list_templates(request: web.Request) -> web.Response:
    api, asked = with_key(request), wire.query(request, wire.Page)
    by_name = defaultdict(list)
    for version in await api.pages("ListTemplates", pb.ListTemplatesRequest(), "templates"):
        by_name[version.name].append(version)
    left = sorted(name for name in by_name if name > asked.next_token)
    shown = left[: asked.limit or DEFAULT_PAGE_SIZE]
    return wire.page(
        [_describe(by_name[name]) for name in shown], "" if shown == left else shown[-1]
    )


@routes.get("/v2/templates/{template}")
async def get_template(request: web.Request) -> web.Response:
    api = with_key(request)
    versions = await _versions(api, request.match_info["template"])
    fields = _describe(versions)
    if default := _default(versions):
        fields["defaultBuild"] = _describe_build(_build_of(default), default)
    return web.json_response(fields)


@routes.get("/templates/{template}/builds")
async def list_builds(request: web.Request) -> web.Response:
    api, asked = with_key(request), wire.query(request, BuildFilter)
    name = _name(request.match_info["template"])
    statuses, tags = set(wire.items(asked.statuses)), set(wire.items(asked.tags))
    if unknown := statuses.difference(STATUSES.values()):
        raise InvalidArgumentError(f"statuses cannot hold {quoted(min(unknown))}")
    page = await api.call_repeating("ListBuilds", pb.ListBuildsRequest(**asked.fields, name=name))
    versions = {each.id: each for each in await _versions(api, name, may_lack=bool(page.builds))}
    found = [_describe_build(each, versions.get(each.template)) for each in page.builds]
    found = [each for each in found if not statuses or each["status"] in statuses]
    found = [each for each in found if not tags or tags.intersection(each["tags"])]
    return wire.page(found, page.next_page_token)


@routes.delete("/templates/{template:.+}")
async def delete(request: web.Request) -> web.Response:
    api, reference = with_key(request), request.match_info["template"]
    try:
        await _delete(api, names.to_template(reference))
    except NotFoundError as error:
        id = await sources.checkpoint_instead(api, reference, error)
        wanted = checkpoint_pb2.DeleteCheckpointRequest(checkpoint=id, request_id=str(uuid.uuid4()))
        await api.call_repeating("DeleteCheckpoint", wanted)
    return wire.done()


def _name(reference: str) -> str:
    """To the API, no name would mean every template."""
    if not (name := names.split(reference)[0]):
        raise InvalidArgumentError(f"{quoted(reference)} does not name a template")
    return name


async def _version(api: Api, reference: str) -> pb.Template:
    wanted = pb.GetTemplateRequest(template=names.to_template(reference))
    version: pb.Template = await api.call_repeating("GetTemplate", wanted)
    return version


async def _versions(api: Api, reference: str, *, may_lack: bool = False) -> list[pb.Template]:
    """Newest first."""
    wanted = pb.ListTemplatesRequest(name=_name(reference))
    found = await api.pages("ListTemplates", wanted, "templates")
    # Asking for it by name gets the error that says what there is instead.
    return found if found or may_lack else [await _version(api, wanted.name)]


async def _delete(api: Api, template: str) -> None:
    wanted = pb.DeleteTemplateRequest(template=template, request_id=str(uuid.uuid4()))
    await api.call_repeating("DeleteTemplate", wanted)


def _default(versions: list[pb.Template]) -> pb.Template | None:
    return next((each for each in versions if names.swap_tag(names.DEFAULT_TAG) in each.tags), None)


def _created(version: pb.Template) -> str:
    return version.create_time.ToJsonString()


def _sizes(version: pb.Template) -> Json:
    return {
        "cpuCount": version.vcpus,
        "memoryMB": version.memory_mib,
        "diskSizeMB": version.disk_mib,
        "envdVersion": ENVD_VERSION,
    }


def _describe(versions: list[pb.Template]) -> Json:
    """Skerry does not count a template's uses, and the SDKs need a number."""
    version = _default(versions) or versions[0]
    return _sizes(version) | {
        "templateID": version.name,
        "buildID": names.to_uuid(version.build),
        "buildStatus": "ready",
        "buildCount": len(versions),
        "names": [version.name],
        "aliases": [version.name],
        "public": False,
        "isDefault": False,
        "createdAt": _created(versions[-1]),
        "updatedAt": _created(versions[0]),
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
    }


def _build_of(version: pb.Template) -> pb.Build:
    made = version.create_time
    return pb.Build(
        id=version.build, state=pb.Build.STATE_SUCCEEDED, create_time=made, end_time=made
    )


def _describe_build(build: pb.Build, version: pb.Template | None) -> Json:
    end = build.end_time.ToJsonString() if build.HasField("end_time") else None
    return _sizes(version or pb.Template()) | {
        "buildID": names.to_uuid(build.id),
        "status": STATUSES[build.state],
        "tags": [names.swap_tag(tag) for tag in version.tags] if version else [],
        "createdAt": build.create_time.ToJsonString(),
        "updatedAt": end or build.create_time.ToJsonString(),
        **({"finishedAt": end} if end else {}),
    }
