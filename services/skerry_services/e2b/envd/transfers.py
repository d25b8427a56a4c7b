"""envd's `/files`: downloads and uploads, for a token or a signed URL."""

import base64
import posixpath
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from pydantic import Field

from skerry._paths import to_wire
from skerry.errors import InvalidArgumentError, UnauthenticatedError
from skerry.v1 import file_pb2
from skerry.v1.access_pb2 import RedeemSignatureRequest
from skerry_common.web import PIECE_BYTES
from skerry_services.e2b import wire
from skerry_services.e2b.addressing import TOKEN_HEADER, target_of
from skerry_services.e2b.envd.filesystem import METADATA_PREFIX, metadata_of
from skerry_services.e2b.envd.guests import guest_of, opened_by
from skerry_services.e2b.failures import unsupported
from skerry_services.e2b.files import Files, shown
from skerry_services.e2b.upstream import API
from skerry_services.e2b.wire import Json, Model

_METADATA_HEADER = "x-metadata-"
_FILENAME = re.compile(r';\s*filename=(?:"((?:[^"\\]|\\.)*)"|([^";\s]+))', re.IGNORECASE)
# As forms and the SDKs spell what a quoted name cannot hold.
_ESCAPES = {"%22": '"', "%0A": "\n", "%0D": "\r", "\\\\": "\\", '\\"': '"'}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))

routes = web.RouteTableDef()


class Transfer(Model):
    path: str = ""
    username: str = ""
    signature: str = ""
    expiration: int | None = Field(None, alias="signature_expiration", ge=0, lt=2**37)


@routes.get("/files")
async def download(request: web.Request) -> web.StreamResponse:
    asked = wire.query(request, Transfer)
    return await (await _files(request, asked, write=False)).download(request, asked.path)


@routes.post("/files")
async def upload(request: web.Request) -> web.Response:
    asked = wire.query(request, Transfer)
    files = await _files(request, asked, write=True)
    attributes = {
        METADATA_PREFIX + name[len(_METADATA_HEADER) :].lower(): value
        for name, value in request.headers.items()
        if name.lower().startswith(_METADATA_HEADER)
    }
    written: list[file_pb2.FileInfo] = []
    async for name, pieces in _uploads(request):
        if not (asked.path or name):
            raise InvalidArgumentError("the upload has no path; give it as a parameter")
        if asked.path and written:
            raise InvalidArgumentError("path names one file, and the form has more; leave it out")
        written.append(await files.write(asked.path or name, pieces, attributes=attributes))
    return web.json_response([_describe(each) for each in written])


async def _files(request: web.Request, asked: Transfer, *, write: bool) -> Files:
    if TOKEN_HEADER in request.headers or not asked.signature:
        guest = guest_of(request)
        return guest._replace(user=asked.username or guest.user).files
    try:
        # A plus that nobody escaped has been read as a space.
        digest = base64.b64decode(asked.signature.removeprefix("v1_").replace(" ", "+") + "==")
    except ValueError:
        raise UnauthenticatedError("the signature is not valid here") from None
    wanted = RedeemSignatureRequest(
        sandbox=target_of(request).sandbox,
        path=to_wire(asked.path),
        write=write,
        user=asked.username,
        signature=digest,
    )
    if asked.expiration is not None:
        wanted.expire_time.seconds = asked.expiration
    redeemed = await request.app[API].acting_as("").call_repeating("RedeemSignature", wanted)
    return opened_by(request, redeemed.token, asked.username).files


async def _uploads(request: web.Request) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
    if not request.content_type.startswith("multipart/"):
        yield "", wire.pieces(request)
        return
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise unsupported("a compressed form", "send the file as application/octet-stream")
    with _explaining_bad_forms():
        form = await request.multipart()
    while True:
        with _explaining_bad_forms():
            part = await form.next()
        if part is None:
            return
        if isinstance(part, BodyPartReader):
            # aiohttp's own reading of the name drops its leading slash.
            found = _FILENAME.search(part.headers.get("Content-Disposition", ""))
            name = found[1] or found[2] or "" if found else ""
            if found or part.name == "file":
                yield _ESCAPE.sub(lambda match: _ESCAPES[match[0]], name), _content(part)


async def _content(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        with _explaining_bad_forms():
            piece = await part.read_chunk(PIECE_BYTES)
        if piece:
            yield piece


@contextmanager
def _explaining_bad_forms() -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise InvalidArgumentError("the body is not a whole multipart form") from None


def _describe(info: file_pb2.FileInfo) -> Json:
    """Older SDKs fail on any other key."""
    path, metadata = shown(info.path), metadata_of(info)
    fields = {"name": posixpath.basename(path), "type": "file", "path": path}
    return fields | ({"metadata": metadata} if metadata else {})
