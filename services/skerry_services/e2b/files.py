"""The files of a sandbox or volume. As in E2B, a user owns what it makes and is never refused."""

import posixpath
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from aiohttp import web
from google.protobuf.message_factory import GetMessageClass

from skerry._messages import build
from skerry._paths import from_wire, to_wire
from skerry._services import METHODS
from skerry.errors import ResourceExhaustedError
from skerry.v1 import file_pb2 as pb
from skerry_services.e2b import limits
from skerry_services.e2b.upstream import Api

# A browser that is sent to a signed URL must not run a guest's file as a page of this origin.
_INERT = {
    "Content-Type": "application/octet-stream",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "sandbox",
}


def shown(path: str) -> str:
    """E2B's messages cannot spell a byte that is not UTF-8."""
    return from_wire(path).encode(errors="surrogateescape").decode(errors="replace")


@dataclass(frozen=True)
class Files:
    api: Api
    holder: str
    user: str
    cwd: str = "~"

    def request(self, method: str, path: str, **fields: Any) -> Any:
        return build(
            GetMessageClass(METHODS[method].input_type),
            sandbox=self.holder,
            path=to_wire(path or "."),
            user=self.user,
            cwd=self.cwd,
            override_permissions=True,
            **fields,
        )

    async def once(self, method: str, path: str, **fields: Any) -> Any:
        wanted = self.request(method, path, request_id=str(uuid.uuid4()), **fields)
        return await self.api.call_repeating(method, wanted)

    async def stat(self, path: str) -> pb.FileInfo:
        wanted = self.request("StatFile", path)
        info: pb.FileInfo = await self.api.call_repeating("StatFile", wanted)
        return info

    async def walk(self, path: str, depth: int) -> list[pb.FileInfo]:
        """Depth first, in the order of the names. No link is followed below the top."""
        found: list[pb.FileInfo] = []
        waiting: list[tuple[pb.FileInfo, int]] = []
        count = size_bytes = 0

        def check(page: pb.ListFilesResponse) -> None:
            nonlocal count, size_bytes
            count, size_bytes = count + len(page.files), size_bytes + page.ByteSize()
            if count > limits.MAX_LISTED_FILES or size_bytes > limits.MAX_LISTED_BYTES:
                raise ResourceExhaustedError(
                    f"there are over {limits.MAX_LISTED_FILES} entries, or they take over "
                    f"{limits.MAX_LISTED_BYTES >> 20} MiB; list with a smaller depth"
                )

        async def enter(folder: str, levels: int) -> None:
            wanted, limit = self.request("ListFiles", folder), limits.MAX_LISTED_FILES + 1 - count
            inside = await self.api.pages("ListFiles", wanted, "files", limit, check)
            waiting.extend((each, levels - 1) for each in reversed(inside))

        await enter(path, depth)
        while waiting:
            info, levels = waiting.pop()
            found.append(info)
            if levels and info.type == pb.FILE_TYPE_FOLDER:
                await enter(from_wire(info.path), levels)
        return found

    async def write(self, path: str, pieces: AsyncIterator[bytes], **fields: Any) -> pb.FileInfo:
        first = self.request("WriteFile", path, **fields)

        async def requests() -> AsyncIterator[pb.WriteFileRequest]:
            yield first
            async for piece in pieces:
                yield pb.WriteFileRequest(data=piece)
            yield pb.WriteFileRequest(finish=True)

        info: pb.FileInfo = await self.api.call("WriteFile", requests())
        return info

    async def download(self, request: web.Request, path: str) -> web.StreamResponse:
        reply = web.StreamResponse(headers=_INERT)
        async with aclosing(self.api.stream("ReadFile", self.request("ReadFile", path))) as parts:
            async for part in parts:
                if not reply.prepared:
                    name = quote(posixpath.basename(shown(part.file.path)))
                    reply.headers["Content-Disposition"] = f"inline; filename*=UTF-8''{name}"
                    await reply.prepare(request)
                if request.method == "HEAD":
                    break
                await reply.write(part.data)
        return reply
