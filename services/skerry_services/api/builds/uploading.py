"""Uploads, on their way into the database and out of it, a chunk at a time."""

import hashlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack

from skerry._archives import MAX_UPLOAD_GIB, too_large
from skerry.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, quoted
from skerry_services.api.builds.limits import MAX_PROJECT_UPLOADS_GIB
from skerry_store import uploads
from skerry_store.database import Database
from skerry_store.uploads import CHUNK_BYTES, Upload

_DIGEST = re.compile("[0-9a-f]{64}")
_ALIAS = re.compile("[A-Za-z0-9._-]{1,255}")


def check_alias(alias: str) -> None:
    if not _ALIAS.fullmatch(alias) or _DIGEST.fullmatch(alias):
        raise InvalidArgumentError(
            f"alias cannot be {quoted(alias)}; use up to 255 letters, digits, '.', '_' and '-', "
            "which do not read as a SHA-256"
        )


async def store(database: Database, project_id: str, pieces: AsyncIterator[bytes]) -> Upload:
    id, digest, size = await uploads.begin(database, project_id), hashlib.sha256(), 0
    async with AsyncExitStack() as on_failure:
        on_failure.push_async_callback(uploads.delete, database, id)
        async for chunk in in_chunks(pieces):
            if size + len(chunk) > MAX_UPLOAD_GIB << 30:
                raise too_large()
            total = await uploads.append(database, id, size // CHUNK_BYTES, chunk)
            digest.update(chunk)
            size += len(chunk)
            is_full = total > MAX_PROJECT_UPLOADS_GIB << 30
            if is_full and not await uploads.delete_oldest(database, project_id):
                raise ResourceExhaustedError(
                    f"the project's uploads in use have {MAX_PROJECT_UPLOADS_GIB} GiB, which is "
                    "the limit; wait for a build to end",
                    "TOO_MANY_UPLOADS",
                )
        await uploads.mark_whole(database, id, digest.hexdigest())
        on_failure.pop_all()
    return await find(database, project_id, digest.hexdigest())


async def find(database: Database, project_id: str, sha256: str) -> Upload:
    """An alias will do as well."""
    if _ALIAS.fullmatch(sha256) and (upload := await uploads.use(database, project_id, sha256)):
        return upload
    raise NotFoundError(
        f"no upload has the SHA-256 {quoted(sha256)}; send it with CreateUpload", "UPLOAD_NOT_FOUND"
    )


async def in_chunks(pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    pending = bytearray()
    async for piece in pieces:
        pending += piece
        while len(pending) >= CHUNK_BYTES:
            yield bytes(pending[:CHUNK_BYTES])
            del pending[:CHUNK_BYTES]
    if pending:
        yield bytes(pending)


class Reader:
    """It keeps the last chunk, from which the next small file is likely to come too."""

    def __init__(self, database: Database, upload: Upload) -> None:
        self.upload = upload
        self._database = database
        self._last = (-1, b"")

    def peek(self, offset: int, size: int) -> bytes | None:
        """Those bytes, if they can be had with no query."""
        number, start = divmod(offset, CHUNK_BYTES)
        is_here = number == self._last[0] and start + size <= CHUNK_BYTES
        return self._last[1][start : start + size] if is_here else None

    async def read(self, offset: int, size: int) -> AsyncGenerator[bytes, None]:
        end = min(offset + size, self.upload.size_bytes)
        while offset < end:
            number, start = divmod(offset, CHUNK_BYTES)
            if number != self._last[0]:
                self._last = (
                    number,
                    await uploads.read_chunk(self._database, self.upload.id, number),
                )
            piece = self._last[1][start : start + end - offset]
            offset += len(piece)
            yield piece
