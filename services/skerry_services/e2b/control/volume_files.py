"""A volume's content, for whoever has its token."""

import posixpath
from contextlib import suppress

from aiohttp import web
from pydantic import Field

from skerry.errors import AlreadyExistsError, NotFoundError, quoted
from skerry.v1 import file_pb2 as pb
from skerry_common import ids
from skerry_services.e2b import wire
from skerry_services.e2b.files import Files, shown
from skerry_services.e2b.upstream import API, bearer
from skerry_services.e2b.wire import Count, Json, Model

# The ids of the account `user`.
_DEFAULT_ID = 1000
_TYPES = {
    pb.FILE_TYPE_FILE: "file",
    pb.FILE_TYPE_FOLDER: "directory",
    pb.FILE_TYPE_SYMLINK: "symlink",
}

routes = web.RouteTableDef()


class Place(Model):
    path: str


class Listing(Place):
    depth: Count = 1


class Ownership(Model):
    uid: int | None = Field(None, ge=0, lt=2**32)
    gid: int | None = Field(None, ge=0, lt=2**32)
    mode: Count | None = None


class Creation(Place, Ownership):
    force: bool | None = None

    @property
    def user(self) -> str:
        return ":".join(str(_DEFAULT_ID if id is None else id) for id in (self.uid, self.gid))


@routes.get("/volumecontent/{id}/file")
async def read(request: web.Request) -> web.StreamResponse:
    return await _files(request).download(request, wire.query(request, Place).path)


@routes.put("/volumecontent/{id}/file")
async def write(request: web.Request) -> web.Response:
    asked = wire.query(request, Creation)
    files = _files(request, asked.user)
    if asked.force is False:
        with suppress(NotFoundError):
            await files.stat(asked.path)
            raise AlreadyExistsError(f"{quoted(asked.path)} exists; use force to replace it")
    written = await files.write(asked.path, wire.pieces(request), mode=asked.mode)
    return web.json_response(_describe(written), status=201)


@routes.get("/volumecontent/{id}/dir")
async def list_folder(request: web.Request) -> web.Response:
    asked = wire.query(request, Listing)
    found = await _files(request).walk(asked.path, asked.depth or 1)
    return web.json_response([_describe(each) for each in found if each.path != "/lost+found"])


@routes.post("/volumecontent/{id}/dir")
async def make_folder(request: web.Request) -> web.Response:
    asked = wire.query(request, Creation)
    files = _files(request, asked.user)
    if not asked.force:
        await files.stat(posixpath.dirname(asked.path.rstrip("/")) or "/")
    made = await files.once(
        "MakeFolder", asked.path, mode=asked.mode, allow_existing=bool(asked.force)
    )
    return web.json_response(_describe(made), status=201)


@routes.get("/volumecontent/{id}/path")
async def stat(request: web.Request) -> web.Response:
    found = await _files(request).stat(wire.query(request, Place).path)
    return web.json_response(_describe(found))


@routes.patch("/volumecontent/{id}/path")
async def update(request: web.Request) -> web.Response:
    path, asked = wire.query(request, Place).path, await wire.body(request, Ownership)
    files = _files(request)
    wanted = files.request("UpdateFile", path, uid=asked.uid, gid=asked.gid, mode=asked.mode)
    return web.json_response(_describe(await files.api.call_repeating("UpdateFile", wanted)))


@routes.delete("/volumecontent/{id}/path")
async def remove(request: web.Request) -> web.Response:
    await _files(request).once("RemoveFile", wire.query(request, Place).path, recursive=True)
    return wire.done()


def _files(request: web.Request, user: str = str(_DEFAULT_ID)) -> Files:
    if not ids.has_form("vol", id := request.match_info["id"]):
        raise NotFoundError(f"volume {quoted(id)} does not exist", "VOLUME_NOT_FOUND")
    return Files(request.app[API].acting_as(bearer(request)), id, user, cwd="/")


def _describe(info: pb.FileInfo) -> Json:
    return {
        "name": posixpath.basename(shown(info.path)),
        "type": _TYPES.get(info.type, "unknown"),
        "path": shown(info.path),
        "size": info.size_bytes,
        "mode": info.mode,
        "uid": info.uid,
        "gid": info.gid,
        "atime": info.access_time.ToJsonString(),
        "mtime": info.modify_time.ToJsonString(),
        "ctime": info.change_time.ToJsonString(),
        **({"target": shown(info.link_target)} if info.link_target else {}),
    }
