import uuid

from aiohttp import web

from skerry.v1 import volume_pb2 as pb
from skerry.v1.access_pb2 import CreateAccessTokenRequest
from skerry_services.e2b import wire
from skerry_services.e2b.upstream import Api, with_key
from skerry_services.e2b.wire import Json, Model

routes = web.RouteTableDef()


class NewVolume(Model):
    name: str


@routes.post("/volumes")
async def create(request: web.Request) -> web.Response:
    api = with_key(request)
    volume = pb.Volume(name=(await wire.body(request, NewVolume)).name)
    wanted = pb.CreateVolumeRequest(volume=volume, request_id=str(uuid.uuid4()))
    created = await api.call_repeating("CreateVolume", wanted)
    return web.json_response(await _with_token(api, created), status=201)


@routes.get("/volumes")
async def list_volumes(request: web.Request) -> web.Response:
    found = await with_key(request).pages("ListVolumes", pb.ListVolumesRequest(), "volumes")
    return web.json_response([_describe(each) for each in found])


@routes.get("/volumes/{id}")
async def get_volume(request: web.Request) -> web.Response:
    api, wanted = with_key(request), pb.GetVolumeRequest(volume=request.match_info["id"])
    return web.json_response(await _with_token(api, await api.call_repeating("GetVolume", wanted)))


@routes.delete("/volumes/{id}")
async def delete(request: web.Request) -> web.Response:
    wanted = pb.DeleteVolumeRequest(volume=request.match_info["id"], request_id=str(uuid.uuid4()))
    await with_key(request).call_repeating("DeleteVolume", wanted)
    return wire.done()


def _describe(volume: pb.Volume) -> Json:
    return {"volumeID": volume.id, "name": volume.name}


async def _with_token(api: Api, volume: pb.Volume) -> Json:
    token = await api.token(CreateAccessTokenRequest(volume=volume.id))
    return _describe(volume) | {"token": token}
