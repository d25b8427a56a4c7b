"""envd's `filesystem.Filesystem`, but for its watches."""

import posixpath
import stat

from aiohttp import web

from skerry._paths import to_wire
from skerry.errors import AlreadyExistsError, InvalidArgumentError
from skerry.v1 import file_pb2 as pb
from skerry_services.e2b.envd import connect
from skerry_services.e2b.envd.guests import Guest
from skerry_services.e2b.files import shown
from skerry_services.e2b.wire import Count, Json, Model

SERVICE = "filesystem.Filesystem"
# A file's metadata are its extended attributes whose names begin so.
METADATA_PREFIX = "e2b."
_TYPES = {pb.FILE_TYPE_FILE: "FILE_TYPE_FILE", pb.FILE_TYPE_FOLDER: "FILE_TYPE_DIRECTORY"}
_LETTERS = {pb.FILE_TYPE_FOLDER: "d", pb.FILE_TYPE_SYMLINK: "L"}

routes = web.RouteTableDef()
service = connect.Service(SERVICE, routes)


class Place(Model):
    path: str = ""


class Listing(Place):
    depth: Count = 1


class Move(Model):
    source: str
    destination: str


@service.unary("Stat", Place)
async def get_info(guest: Guest, asked: Place) -> Json:
    return {"entry": to_entry(await guest.files.stat(asked.path))}


@service.unary("ListDir", Listing)
async def list_folder(guest: Guest, asked: Listing) -> Json:
    found = await guest.files.walk(asked.path, asked.depth or 1)
    return {"entries": [to_entry(each) for each in found]}


@service.unary("MakeDir", Place)
async def make_folder(guest: Guest, asked: Place) -> Json:
    try:
        return {"entry": to_entry(await guest.files.once("MakeFolder", asked.path))}
    except AlreadyExistsError as error:
        # The SDKs take this one to mean that the folder is there.
        if _type_of(await guest.files.stat(asked.path)) == pb.FILE_TYPE_FOLDER:
            raise
        raise InvalidArgumentError(f"{error}, and is not a directory") from None


@service.unary("Move", Move)
async def move(guest: Guest, asked: Move) -> Json:
    destination = to_wire(asked.destination.rstrip("/") or "/")
    moved = await guest.files.once("MoveFile", asked.source, destination=destination)
    return {"entry": to_entry(moved)}


@service.unary("Remove", Place)
async def remove(guest: Guest, asked: Place) -> Json:
    if not asked.path:
        raise InvalidArgumentError("path is empty; name what to remove")
    await guest.files.once("RemoveFile", asked.path, recursive=True, allow_missing=True)
    return {}


def to_entry(info: pb.FileInfo) -> Json:
    """The SDKs list only files and folders, so a link has its target's type, or else a file's."""
    path = shown(info.path)
    entry = {
        "name": posixpath.basename(path) or path,
        "type": _TYPES.get(_type_of(info), "FILE_TYPE_UNSPECIFIED"),
        "path": path,
        "size": str(info.size_bytes),
        "mode": info.mode & 0o777,
        "permissions": _LETTERS.get(info.type, "-") + stat.filemode(info.mode & 0o777)[1:],
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": info.modify_time.ToJsonString(),
    }
    if info.type == pb.FILE_TYPE_SYMLINK:
        entry |= {"isSymlink": True, "symlinkTarget": shown(info.resolved_path or info.link_target)}
    return entry | ({"metadata": metadata} if (metadata := metadata_of(info)) else {})


def metadata_of(info: pb.FileInfo) -> dict[str, str]:
    return {
        name.removeprefix(METADATA_PREFIX): value
        for name, value in info.attributes.items()
        if name.startswith(METADATA_PREFIX)
    }


def _type_of(info: pb.FileInfo) -> pb.FileType.ValueType:
    is_link = info.type == pb.FILE_TYPE_SYMLINK
    return info.resolved_type or pb.FILE_TYPE_FILE if is_link else info.type
