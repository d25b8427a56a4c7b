"""The files in a sandbox. A relative path, and `user`, mean what they do for a command."""

import builtins
import os
import sys
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from google.protobuf.message import Message

from skerry import _packing, _sources, errors
from skerry._deriving import blocking, iterating, wrapped
from skerry._messages import build
from skerry._paths import AnyPath, name_of, to_wire
from skerry._sources import Content
from skerry._transport import Transport, drive, is_outage
from skerry._unpacking import Unpacker
from skerry.file_info import Copied, FileEvent, FileInfo
from skerry.v1 import file_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")
OnProgress = Callable[[Copied], object]

MAX_READ_BYTES = 256 << 20
MAX_LISTED = 100_000


class AsyncWatch:
    """The changes in a folder since the watch began. It ends if the folder is removed or moved."""

    def __init__(self, responses: AsyncGenerator[pb.WatchFilesResponse, None]) -> None:
        self._responses = responses
        self._events: deque[pb.FileEvent] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        while not self._events:
            self._events.extend((await anext(self._responses)).events)
        return FileEvent.from_message(self._events.popleft())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._responses.aclose()


class AsyncFiles:
    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id

    async def read(
        self, path: AnyPath, *, offset: int = 0, length: int | None = None, user: str | None = None
    ) -> bytes:
        parts, size = [], 0
        async with aclosing(self.stream(path, offset=offset, length=length, user=user)) as chunks:
            async for chunk in chunks:
                parts.append(chunk)
                if (size := size + len(chunk)) > MAX_READ_BYTES:
                    raise errors.ResourceExhaustedError(
                        f"{errors.quoted(os.fsdecode(path))} passes {MAX_READ_BYTES >> 20} MiB; "
                        "take it with stream or download",
                        "FILE_TOO_LARGE",
                    )
        return b"".join(parts)

    async def read_text(self, path: AnyPath, *, user: str | None = None) -> str:
        """As UTF-8 text, with U+FFFD for whatever is not."""
        return (await self.read(path, user=user)).decode(errors="replace")

    async def stream(
        self, path: AnyPath, *, offset: int = 0, length: int | None = None, user: str | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yields a file of any size. After an outage it continues, if the file has not changed."""
        request = self._request(pb.ReadFileRequest, path, user, offset=offset, length=length)
        file = None
        while True:
            first, rest = await self._transport.open_stream("ReadFile", request, is_outage)
            async with aclosing(rest):
                if (file := file or first.file) != first.file:
                    raise errors.AbortedError(
                        f"{errors.quoted(file.path)} changed while the connection was broken; "
                        "read it again",
                        "FILE_CHANGED",
                    )
                try:
                    async for response in _chain(first, rest):
                        if data := response.data:
                            request.offset += len(data)
                            if length is not None:
                                request.length -= len(data)
                            yield data
                    return
                except errors.UnavailableError:
                    continue

    async def write(
        self, path: AnyPath, content: Content, *, mode: int | None = None, user: str | None = None
    ) -> FileInfo:
        """Takes bytes, text, an open file or an iterable. If it fails, the old file stays."""
        first = self._request(pb.WriteFileRequest, path, user, mode=mode)

        async def requests() -> AsyncIterator[pb.WriteFileRequest]:
            yield first
            async with aclosing(_sources.chunks(self._transport, content)) as chunks:
                async for chunk in chunks:
                    is_last = len(chunk) < _sources.CHUNK_BYTES
                    yield pb.WriteFileRequest(data=chunk, finish=is_last)
                    if is_last:
                        return
            yield pb.WriteFileRequest(finish=True)

        def call() -> Awaitable[Any]:
            return self._transport.call("WriteFile", requests())

        if _sources.is_repeatable(content):
            return FileInfo.from_message(await self._transport.repeating(call, is_outage))
        return FileInfo.from_message(await call())

    async def stat(
        self, path: AnyPath, *, follow_links: bool = False, user: str | None = None
    ) -> FileInfo:
        request = self._request(pb.StatFileRequest, path, user, follow_links=follow_links)
        return FileInfo.from_message(await self._call("StatFile", request))

    async def exists(self, path: AnyPath, *, user: str | None = None) -> bool:
        """A link that leads nowhere exists."""
        try:
            await self.stat(path, user=user)
        except errors.SkerryError as error:
            if error.reason in ("FILE_NOT_FOUND", "NOT_A_FOLDER"):
                return False
            raise
        return True

    async def list(
        self, path: AnyPath = ".", *, limit: int | None = None, user: str | None = None
    ) -> builtins.list[FileInfo]:
        """Returns what a folder holds, or the first `limit` of that, in the order of the names."""
        request = self._request(pb.ListFilesRequest, path, user)
        count = size = 0

        def check(page: pb.ListFilesResponse) -> None:
            nonlocal count, size
            count, size = count + len(page.files), size + page.ByteSize()
            if count > (limit or MAX_LISTED) or size > MAX_READ_BYTES:
                raise errors.ResourceExhaustedError(
                    f"the listing of {errors.quoted(os.fsdecode(path))} passes {MAX_LISTED} names "
                    f"or {MAX_READ_BYTES >> 20} MiB; give a limit, or use a command",
                    "FOLDER_TOO_LARGE",
                )

        most = limit or sys.maxsize
        found = await self._transport.pages("ListFiles", request, "files", most, check)
        return [FileInfo.from_message(each) for each in found]

    async def mkdir(
        self,
        path: AnyPath,
        *,
        mode: int | None = None,
        exist_ok: bool = True,
        user: str | None = None,
    ) -> FileInfo:
        """Makes any missing folders above it too."""
        request = self._change(pb.MakeFolderRequest, path, user, mode=mode, allow_existing=exist_ok)
        return FileInfo.from_message(await self._call("MakeFolder", request))

    async def move(
        self, path: AnyPath, destination: AnyPath, *, user: str | None = None
    ) -> FileInfo:
        """It becomes `destination`, or goes into it if that ends in a slash. It replaces a file."""
        request = self._change(pb.MoveFileRequest, path, user, destination=to_wire(destination))
        return FileInfo.from_message(await self._call("MoveFile", request))

    async def remove(
        self,
        path: AnyPath,
        *,
        recursive: bool = False,
        missing_ok: bool = False,
        user: str | None = None,
    ) -> None:
        options = {"recursive": recursive, "allow_missing": missing_ok}
        await self._call("RemoveFile", self._change(pb.RemoveFileRequest, path, user, **options))

    async def watch(
        self,
        path: AnyPath = ".",
        *,
        recursive: bool = False,
        timeout: float | None = None,
        user: str | None = None,
    ) -> AsyncWatch:
        """Returns once the watch has begun, so it sees every change that is made after.

        After `timeout` seconds in all, it raises `DeadlineExceededError`.
        """
        request = self._request(pb.WatchFilesRequest, path, user, recursive=recursive)
        _, responses = await self._transport.open_stream("WatchFiles", request, is_outage, timeout)
        return AsyncWatch(responses)

    async def upload(
        self,
        source: AnyPath,
        destination: AnyPath,
        *,
        user: str | None = None,
        override_permissions: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Copied:
        """Copies a local file or folder to `destination`, or into it if that ends in a slash.

        With `override_permissions` it writes wherever root could, and `user` only owns the copies.
        """
        top, target = Path(os.fsdecode(source)), os.fsdecode(destination)
        _packing.check_source(top)
        if target.endswith("/"):
            target += name_of(os.fsdecode(source))
        first = self._request(
            pb.UploadFilesRequest, target, user, override_permissions=override_permissions
        )
        total = await self._transport.off_loop(partial(_packing.measure, top)) if on_progress else 0

        async def requests(copied: Copied) -> AsyncIterator[pb.UploadFilesRequest]:
            yield first
            batches = _packing.batches(top)
            while batch := await self._transport.off_loop(partial(next, batches, [])):
                yield pb.UploadFilesRequest(
                    pieces=(piece for piece in batch if piece.type != pb.FILE_TYPE_OTHER)
                )
                _report(copied, batch, on_progress)
            yield pb.UploadFilesRequest(finish=True)

        async def attempt() -> Copied:
            copied = Copied(total_bytes=total)
            await self._transport.call("UploadFiles", requests(copied))
            return copied

        return await self._transport.repeating(attempt, is_outage)

    async def download(
        self,
        source: AnyPath,
        destination: AnyPath,
        *,
        user: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> Copied:
        """The reverse of `upload`. Nothing that the guest sends can be written anywhere else."""
        request = self._request(pb.DownloadFilesRequest, source, user, measure=bool(on_progress))
        if not (target := os.fsdecode(destination)):
            raise errors.InvalidArgumentError("destination is empty; name a file or a folder")
        name = name_of(os.fsdecode(source)) if target.endswith("/") else ""

        async def attempt() -> Copied:
            copied, responses = Copied(), self._transport.stream("DownloadFiles", request)
            with closing(Unpacker(Path(target, name), follow=not name)) as unpacker:
                async with aclosing(responses):
                    async for response in responses:
                        await self._transport.off_loop(partial(unpacker.add, response.pieces))
                        copied.total_bytes = response.total_bytes
                        _report(copied, response.pieces, on_progress)
                unpacker.finish()
            return copied

        return await self._transport.repeating(attempt, is_outage)

    def _request(self, kind: type[M], path: AnyPath, user: str | None, **fields: object) -> M:
        return build(kind, sandbox=self._sandbox_id, path=to_wire(path), user=user, **fields)

    def _change(self, kind: type[M], path: AnyPath, user: str | None, **fields: object) -> M:
        return self._request(kind, path, user, request_id=str(uuid.uuid4()), **fields)

    async def _call(self, method: str, request: Message) -> Any:
        return await self._transport.call_repeating(method, request, is_outage)


class Watch:
    """The changes in a folder since the watch began. It ends if the folder is removed or moved."""

    def __init__(self, inner: AsyncWatch) -> None:
        self._inner = inner

    def __iter__(self) -> Iterator[FileEvent]:
        return self

    def __next__(self) -> FileEvent:
        if (event := drive(anext(self._inner, None))) is None:
            raise StopIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = blocking(AsyncWatch.close)


class Files:
    def __init__(self, inner: AsyncFiles) -> None:
        self._inner = inner

    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    stream = iterating(AsyncFiles.stream)
    write = blocking(AsyncFiles.write)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    list = blocking(AsyncFiles.list)
    mkdir = blocking(AsyncFiles.mkdir)
    move = blocking(AsyncFiles.move)
    remove = blocking(AsyncFiles.remove)
    watch = wrapped(AsyncFiles.watch, Watch)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)


def _report(copied: Copied, pieces: Iterable[pb.TreePiece], on_progress: OnProgress | None) -> None:
    for piece in pieces:
        copied.count(piece)
    if on_progress:
        on_progress(copied)


async def _chain(first: T, rest: AsyncIterator[T]) -> AsyncIterator[T]:
    yield first
    async for each in rest:
        yield each
