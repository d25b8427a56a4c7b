"""A build: its id comes first, then its files, then its steps, and then it is polled."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from aiohttp import web
from google.protobuf.duration_pb2 import Duration
from pydantic import Field

from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.limits import DEFAULT_DISK_MIB, MAX_DISK_MIB
from skerry.v1 import template_pb2 as pb
from skerry.v1.access_pb2 import CreateAccessTokenRequest
from skerry_services.e2b import wire
from skerry_services.e2b.control import names, sources, steps
from skerry_services.e2b.upstream import API, Api, with_key
from skerry_services.e2b.wire import Count, Json, Model

STATUSES = {
    pb.Build.STATE_WAITING: "waiting",
    pb.Build.STATE_RUNNING: "building",
    pb.Build.STATE_SUCCEEDED: "ready",
    pb.Build.STATE_FAILED: "error",
    pb.Build.STATE_CANCELLED: "error",
}
_UPLOAD_TTL = Duration(seconds=3600)
_GZIP_MAGIC = b"\x1f\x8b"

routes = web.RouteTableDef()


class NewBuild(Model):
    name: str = ""
    alias: str = ""
    tags: list[str] = Field([], max_length=100)
    cpu_count: Count = 0
    memory_mib: Count = Field(0, alias="memoryMB")
    min_free_disk_mb: int = Field(0, ge=0, le=MAX_DISK_MIB - DEFAULT_DISK_MIB)


class LogPage(Model):
    logs_offset: Count = 0
    limit: int = Field(100, ge=0, le=100)


@routes.post("/v3/templates")
async def reserve(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, NewBuild)
    name, tag = names.split(asked.name or asked.alias)
    tags = list(dict.fromkeys([*filter(None, [tag]), *asked.tags])) or [names.DEFAULT_TAG]
    for reference in (name, *(f"{name}:{each}" for each in tags)):
        if await sources.is_snapshot(api, reference):
            raise sources.taken(reference, "snapshot")
    wanted = pb.CreateBuildRequest(
        reserve_only=True,
        name=name,
        tags=map(names.swap_tag, tags),
        vcpus=asked.cpu_count,
        memory_mib=asked.memory_mib,
        disk_mib=asked.min_free_disk_mb and DEFAULT_DISK_MIB + asked.min_free_disk_mb,
        request_id=str(uuid.uuid4()),
    )
    build = await api.call_repeating("CreateBuild", wanted)
    fields = {"public": False, "names": [name], "aliases": [name], "tags": tags}
    return web.json_response(_identity(build) | fields, status=202)


@routes.get("/templates/{template}/files/{hash}")
async def offer_upload(request: web.Request) -> web.Response:
    api, files_hash = with_key(request), request.match_info["hash"]
    token = await api.token(CreateAccessTokenRequest(upload=_alias(files_hash), ttl=_UPLOAD_TTL))
    scheme = "https" if request.headers.get("X-Forwarded-Proto") == "https" else request.scheme
    url = f"{scheme}://{request.host}/uploads/{token}"
    is_present = bool(await _uploaded(api, files_hash))
    return web.json_response({"present": is_present, "url": url}, status=201)


@routes.put("/uploads/{token}")
async def upload(request: web.Request) -> web.Response:
    async def requests() -> AsyncIterator[pb.CreateUploadRequest]:
        async for piece in _as_tar(wire.pieces(request)):
            yield pb.CreateUploadRequest(data=piece)
        yield pb.CreateUploadRequest(finish=True)

    await request.app[API].acting_as(request.match_info["token"]).call("CreateUpload", requests())
    return web.Response()


@routes.post("/v2/templates/{template}/builds/{build}")
async def begin(request: web.Request) -> web.Response:
    api = with_key(request)
    recipe = await wire.body(request, steps.Recipe)
    if bool(recipe.from_image) == bool(recipe.from_template):
        raise InvalidArgumentError("give exactly one of fromImage and fromTemplate")
    has_parent = recipe.from_template and not names.is_base(recipe.from_template)
    parent = await sources.template(api, recipe.from_template) if has_parent else None
    wanted = steps.to_request(recipe, parent)
    wanted.build = names.from_uuid(request.match_info["build"])
    for step in recipe.steps:
        if step.type == "COPY":
            if not (sha256 := await _uploaded(api, step.files_hash)):
                raise InvalidArgumentError(f"the files of {quoted(step.args[0])} were not uploaded")
            wanted.named_contexts[step.files_hash] = sha256
    try:
        await api.call_repeating("CreateBuild", wanted)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(steps.in_terms_of_steps(str(error)), error.reason) from None
    return web.Response(status=202)


@routes.get("/templates/{template}/builds/{build}/status")
async def get_status(request: web.Request) -> web.Response:
    api, asked = with_key(request), wire.query(request, LogPage)
    id, entries = names.from_uuid(request.match_info["build"]), list[Json]()
    # Read first, so that a build which is said to have ended has all of its log.
    build = await api.call_repeating("GetBuild", pb.GetBuildRequest(build=id))
    wanted = pb.WatchBuildRequest(build=id, after=asked.logs_offset, no_follow=True)
    async with aclosing(api.stream("WatchBuild", wanted)) as events:
        async for event in events:
            if event.HasField("end") or len(entries) >= asked.limit:
                break
            # The SDKs find their place by counting entries, so those that were dropped count too.
            lost = min(event.sequence - asked.logs_offset - len(entries) - 1, asked.limit)
            entry = {"timestamp": event.time.ToJsonString(), "level": "info"}
            entries += [entry | {"level": "debug", "message": "(no longer kept)"}] * lost
            entries.append(entry | {"message": event.log.rstrip("\n")})
    del entries[asked.limit :]
    status = _identity(build) | {
        "status": STATUSES[build.state],
        "logEntries": entries,
        "logs": [entry["message"] for entry in entries],
    }
    if status["status"] == "error":
        status["reason"] = steps.to_reason(build)
    return web.json_response(status)


def _identity(build: pb.Build) -> Json:
    return {"templateID": build.name, "buildID": names.to_uuid(build.id)}


def _alias(files_hash: str) -> str:
    return f"e2b-{files_hash}"


async def _uploaded(api: Api, files_hash: str) -> str | None:
    try:
        wanted = pb.GetUploadRequest(upload=_alias(files_hash))
        return str((await api.call_repeating("GetUpload", wanted)).sha256)
    except NotFoundError:
        return None


async def _as_tar(pieces: AsyncGenerator[bytes, None]) -> AsyncIterator[bytes]:
    """No header says whether the archive is compressed."""
    head = b""
    while len(head) < len(_GZIP_MAGIC) and (piece := await anext(pieces, b"")):
        head += piece

    async def again() -> AsyncGenerator[bytes, None]:
        yield head
        async for piece in pieces:
            yield piece

    async for piece in wire.gunzipped(again()) if head.startswith(_GZIP_MAGIC) else again():
        yield piece
