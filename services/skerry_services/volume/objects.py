"""The object store, through the control side, for the length of one ticket."""

import asyncio
import hashlib
from typing import TYPE_CHECKING

import zstandard

from skerry.errors import DataLossError, NotFoundError
from skerry.internal.v1 import objects_pb2
from skerry.internal.v1.common_pb2 import Ticket
from skerry_common.calling import call

if TYPE_CHECKING:
    from skerry.internal.v1.objects_pb2_grpc import ObjectServiceAsyncStub

_PEER = "the controller"
_CALL_SECONDS = 600


class Objects:
    def __init__(self, service: "ObjectServiceAsyncStub", ticket: Ticket) -> None:
        self._service = service
        self._ticket = ticket

    async def put(self, stem: str, content: bytes, last_part: str = "") -> tuple[str, int]:
        """Returns its digest and its stored size. Without a last part, the digest ends its key."""
        packed, sha256 = await asyncio.to_thread(_compress, content)
        key = f"{stem}.{last_part or sha256}"
        request = objects_pb2.PutObjectRequest(ticket=self._ticket, key=key, content=packed)
        await call(self._service.PutObject, request, peer=_PEER, timeout_seconds=_CALL_SECONDS)
        return sha256, len(packed)

    async def get(self, stem: str, sha256: str, last_part: str = "") -> bytes:
        key = f"{stem}.{last_part or sha256}"
        content = await self.find(key, sha256)
        if content is None:
            raise _damaged(key, "is missing")
        return content

    async def find(self, key: str, sha256: str = "") -> bytes | None:
        request = objects_pb2.GetObjectRequest(ticket=self._ticket, key=key)
        try:
            found = await call(
                self._service.GetObject, request, peer=_PEER, timeout_seconds=_CALL_SECONDS
            )
        except NotFoundError:
            return None
        return await asyncio.to_thread(_decompress, key, found.content, sha256)


def _compress(content: bytes) -> tuple[bytes, str]:
    # The frame's own checksum is for the one object that is read with no digest to go by.
    packed = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(content)
    return packed, hashlib.sha256(packed).hexdigest()


def _decompress(key: str, packed: bytes, sha256: str) -> bytes:
    try:
        if not sha256 or hashlib.sha256(packed).hexdigest() == sha256:
            return zstandard.ZstdDecompressor().decompress(packed)
    except zstandard.ZstdError:
        pass
    raise _damaged(key, "is corrupt")


def _damaged(key: str, fault: str) -> DataLossError:
    return DataLossError(
        f"object {key} {fault} in the object store; restore it from a backup, or use another "
        "checkpoint",
        "CORRUPT_OBJECT",
    )
