"""The public FileService. The API relays it here, with the sandbox's name resolved to its id."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry import _paths, limits
from skerry._tree_order import MAX_PIECES, TreeOrder
from skerry.errors import AbortedError, InvalidArgumentError, quoted
from skerry.v1 import file_pb2 as pb
from skerry.v1 import file_pb2_grpc
from skerry_common import ids, validation
from skerry_common.calling import ACCEPTED
from skerry_common.interceptor import Context, ends_with_caller
from skerry_dataplane import file_frames, jobs
from skerry_dataplane.machines import Machines
from skerry_guest.protocol import MAX_PAYLOAD_BYTES, Frame, ProtocolError
from skerry_guest.stepping import MAX_ATTRIBUTES_BYTES

Part = TypeVar("Part", pb.WriteFileRequest, pb.UploadFilesRequest)

_MAX_OFFSET = 2**61
_MAX_ATTRIBUTE_NAME_LENGTH = 250
_TRANSFERS = ("read", "write", "upload", "download")
# However fast a guest says that nothing has changed, it cannot keep this process busy.
_QUIET_PAUSE_SECONDS = 0.02


def register(machines: Machines, server: grpc.aio.Server) -> None:
    file_pb2_grpc.add_FileServiceServicer_to_server(FileServicer(machines), server)


class FileServicer(file_pb2_grpc.FileServiceServicer):
    def __init__(self, machines: Machines) -> None:
        self._machines = machines

    async def ReadFile(
        self, request: pb.ReadFileRequest, context: Context
    ) -> AsyncIterator[pb.ReadFileResponse]:
        validation.check_range("offset", request.offset, 0, _MAX_OFFSET)
        validation.check_range("length", request.length, 0, _MAX_OFFSET)
        length = request.length if request.HasField("length") else None
        left_bytes = _MAX_OFFSET if length is None else length

        def data_of(frame: Frame) -> bytes:
            nonlocal left_bytes
            if (left_bytes := left_bytes - len(frame.payload)) < 0:
                raise ProtocolError("it read more than it was asked for")
            return frame.payload

        async with self._job(request, "read", offset=request.offset, length=length) as (job, first):
            yield pb.ReadFileResponse(data=data_of(first), file=file_frames.file_of(first))
            async with aclosing(job.pull()) as frames:
                async for frame in frames:
                    yield pb.ReadFileResponse(data=data_of(frame))

    @ends_with_caller
    async def WriteFile(
        self, request_iterator: AsyncIterator[pb.WriteFileRequest], context: Context
    ) -> pb.FileInfo:
        request = await _next(request_iterator)
        if request.path.endswith("/"):
            raise InvalidArgumentError(f"{quoted(request.path)} ends in a slash; name a file")
        options = {"mode": _mode(request), "attributes": _attributes(request)}
        async with self._job(request, "write", **options) as (job, _):
            await context.send_initial_metadata([ACCEPTED])
            while True:
                data = request.data
                validation.check_size("data", len(data), MAX_PAYLOAD_BYTES)
                for start in range(0, len(data) or request.finish, job.step_bytes):
                    end = start + job.step_bytes
                    is_last = request.finish and end >= len(data)
                    await job.push(Frame({"finish": is_last}, data[start:end]))
                if request.finish:
                    return file_frames.file_of(await job.finish())
                request = await _next(request_iterator)

    @ends_with_caller
    async def StatFile(self, request: pb.StatFileRequest, context: Context) -> pb.FileInfo:
        async with self._job(request, "stat", follow_links=request.follow_links) as (_, answer):
            return file_frames.file_of(answer)

    @ends_with_caller
    async def ListFiles(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        count = validation.page_size(request.page_size)
        seal = ids.derived("page", request.sandbox, request.cwd, request.path)
        after = _open_token(request.page_token, seal) if request.page_token else ""
        async with self._job(request, "list", after=after, count=count) as (_, answer):
            files, last = file_frames.page_of(answer, after, count)
            return pb.ListFilesResponse(
                files=files,
                next_page_token=last
                and base64.urlsafe_b64encode(f"{seal}/{last}".encode()).decode(),
            )

    @ends_with_caller
    async def MakeFolder(self, request: pb.MakeFolderRequest, context: Context) -> pb.FileInfo:
        options = {"mode": _mode(request), "allow_existing": request.allow_existing}
        async with self._job(request, "mkdir", **options) as (_, answer):
            return file_frames.file_of(answer)

    @ends_with_caller
    async def MoveFile(self, request: pb.MoveFileRequest, context: Context) -> pb.FileInfo:
        destination = request.destination
        if destination.endswith("/") or (destination and not _paths.name_of(destination)):
            if request.path and not _paths.name_of(request.path):
                raise InvalidArgumentError(f"{quoted(request.path)} cannot be moved by that name")
            destination = f"{destination.rstrip('/')}/{_paths.name_of(request.path)}"
        destination = _path("destination", destination)
        async with self._job(request, "move", destination=destination) as (_, answer):
            return file_frames.file_of(answer)

    @ends_with_caller
    async def UpdateFile(self, request: pb.UpdateFileRequest, context: Context) -> pb.FileInfo:
        uid = request.uid if request.HasField("uid") else None
        gid = request.gid if request.HasField("gid") else None
        async with self._job(request, "update", mode=_mode(request), uid=uid, gid=gid) as (
            _,
            answer,
        ):
            return file_frames.file_of(answer)

    @ends_with_caller
    async def RemoveFile(self, request: pb.RemoveFileRequest, context: Context) -> Empty:
        if not _paths.name_of(request.path) and request.path:
            raise InvalidArgumentError(f"{quoted(request.path)} cannot be removed by that name")
        options = {"recursive": request.recursive, "allow_missing": request.allow_missing}
        async with self._job(request, "remove", **options):
            return Empty()

    async def WatchFiles(
        self, request: pb.WatchFilesRequest, context: Context
    ) -> AsyncIterator[pb.WatchFilesResponse]:
        async with self._job(request, "watch", recursive=request.recursive) as (job, _):
            yield pb.WatchFilesResponse()
            async with aclosing(job.pull()) as frames:
                async for frame in frames:
                    if events := file_frames.events_of(frame):
                        yield pb.WatchFilesResponse(events=events)
                    else:
                        await asyncio.sleep(_QUIET_PAUSE_SECONDS)

    @ends_with_caller
    async def CreateWatch(self, request: pb.WatchFilesRequest, context: Context) -> pb.Watch:
        # A poll names no root, and so would look for new folders outside it.
        if request.root:
            raise InvalidArgumentError("a watch that is polled cannot have a root; use WatchFiles")
        async with self._job(request, "collect", recursive=request.recursive) as (_, answer):
            return file_frames.watch_of(answer)

    @ends_with_caller
    async def PollWatch(self, request: pb.PollWatchRequest, context: Context) -> pb.Watch:
        as_root = pb.MakeFolderRequest(
            sandbox=request.sandbox, path="/", request_id=request.request_id
        )
        options = {"watch": ids.checked(request.watch), "end": request.end}
        async with self._job(as_root, "poll", **options) as (_, answer):
            return file_frames.watch_of(answer)

    @ends_with_caller
    async def UploadFiles(
        self, request_iterator: AsyncIterator[pb.UploadFilesRequest], context: Context
    ) -> pb.UploadFilesResponse:
        request, order = await _next(request_iterator), TreeOrder()
        async with self._job(request, "upload") as (job, _):
            await context.send_initial_metadata([ACCEPTED])
            while True:
                _check_pieces(request, order)
                for step in file_frames.steps_of(request.pieces, request.finish, job.step_bytes):
                    await job.push(step)
                if request.finish:
                    await job.finish()
                    return pb.UploadFilesResponse()
                request = await _next(request_iterator)

    async def DownloadFiles(
        self, request: pb.DownloadFilesRequest, context: Context
    ) -> AsyncIterator[pb.DownloadFilesResponse]:
        order = TreeOrder()
        async with self._job(request, "download", measure=request.measure) as (job, first):
            yield file_frames.download_of(first, order)
            async with aclosing(job.pull()) as frames:
                async for frame in frames:
                    yield file_frames.download_of(frame, order)

    @asynccontextmanager
    async def _job(
        self, request: Any, work: str, **options: object
    ) -> AsyncIterator[tuple[jobs.Job, Frame]]:
        """Yields the job, and its first answer."""
        validation.check_text("user", request.user, limits.MAX_USER_LENGTH)
        header = {
            "work": work,
            "path": _path("path", request.path),
            "cwd": request.cwd and _path("cwd", request.cwd),
            "root": request.root and _path("root", request.root),
            "user": request.user,
            "override": request.override_permissions,
            "options": options,
        }
        validation.check_request_id(request_id := getattr(request, "request_id", ""))
        id = ids.derived("job", request_id, header) if request_id else ids.new("job")
        machine = self._machines.get(request.sandbox)
        with machine.activity.in_use():
            async with jobs.running(machine, id, outlives_caller=bool(request_id)) as job:
                if work in _TRANSFERS:
                    job.ask_for_large_steps()
                yield job, await job.begin(header)


async def _next(requests: AsyncIterator[Part]) -> Part:
    async for request in requests:
        return request
    raise AbortedError(
        "the stream ended without `finish`, so its last file was not written", "WRITE_UNFINISHED"
    )


def _path(field: str, text: str) -> str:
    if not text:
        raise InvalidArgumentError(f"{field} is empty; name a file or a folder")
    path = _paths.from_wire(text)
    size = len(path.encode(errors="surrogateescape"))
    validation.check_size(field, size, limits.MAX_PATH_LENGTH)
    return path


def _attributes(request: pb.WriteFileRequest) -> dict[str, str]:
    size = file_frames.attributes_bytes(request.attributes)
    validation.check_size("attributes", size, MAX_ATTRIBUTES_BYTES)
    for name in request.attributes:
        validation.check_text("an attribute's name", name, _MAX_ATTRIBUTE_NAME_LENGTH)
        if not name:
            raise InvalidArgumentError("an attribute has an empty name; give it one")
    return dict(request.attributes)


def _mode(request: pb.WriteFileRequest | pb.MakeFolderRequest | pb.UpdateFileRequest) -> int | None:
    validation.check_range("mode", request.mode, 0, 0o7777)
    return request.mode if request.HasField("mode") else None


def _check_pieces(request: pb.UploadFilesRequest, order: TreeOrder) -> None:
    validation.check_size("a request", len(request.pieces), MAX_PIECES, "pieces")
    size = sum(len(piece.data) for piece in request.pieces)
    validation.check_size("the data of a request's pieces", size, MAX_PAYLOAD_BYTES)
    for piece in request.pieces:
        order.check(piece)
        for field in ("path", "link_target"):
            if text := getattr(piece, field):
                _path(f"a piece's {field}", text)
        if piece.type == pb.FILE_TYPE_OTHER:
            raise InvalidArgumentError("only files, folders and links can be uploaded", "BAD_TREE")
    if request.finish:
        order.check_end()


def _open_token(token: str, seal: str) -> str:
    try:
        found, _, after = base64.urlsafe_b64decode(token).decode().partition("/")
    except ValueError:
        found = after = ""
    if found != seal or not after:
        raise InvalidArgumentError(
            "page_token is not from this listing; keep the path the same, or start again",
            "BAD_PAGE_TOKEN",
        )
    return _path("page_token", after)
