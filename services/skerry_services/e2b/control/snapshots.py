"""E2B's snapshots are checkpoints. It deletes them as templates."""

import uuid

from aiohttp import web
from pydantic import Field

from skerry.v1 import checkpoint_pb2 as pb
from skerry_services.e2b import wire
from skerry_services.e2b.control import names, sources
from skerry_services.e2b.upstream import with_key
from skerry_services.e2b.wire import Json, Model

routes = web.RouteTableDef()


class NewSnapshot(Model):
    name: str = ""
    memory: bool = True


class Filter(wire.Page):
    sandbox: str = Field("", alias="sandboxID")
    name: str = ""


@routes.post("/sandboxes/{id}/snapshots")
async def create(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, NewSnapshot)
    if (name := names.split(asked.name)[0]) and await sources.is_template(api, name):
        raise sources.taken(name, "template")
    checkpoint = pb.Checkpoint(
        sandbox=request.match_info["id"],
        name=names.to_checkpoint(asked.name),
        disk_only=not asked.memory,
    )
    wanted = pb.CreateCheckpointRequest(
        checkpoint=checkpoint, take_name=bool(checkpoint.name), request_id=str(uuid.uuid4())
    )
    created = await api.call_repeating("CreateCheckpoint", wanted)
    return web.json_response(_describe(created), status=201)


@routes.get("/snapshots")
async def list_snapshots(request: web.Request) -> web.Response:
    api, asked = with_key(request), wire.query(request, Filter)
    wanted = pb.ListCheckpointsRequest(
        **asked.fields, sandbox=asked.sandbox, name=names.to_checkpoint(asked.name)
    )
    page = await api.call_repeating("ListCheckpoints", wanted)
    return wire.page([_describe(each) for each in page.checkpoints], page.next_page_token)


def _describe(checkpoint: pb.Checkpoint) -> Json:
    known_as = [names.from_checkpoint(checkpoint.name)] if checkpoint.name else []
    return {"snapshotID": checkpoint.id, "names": known_as}
