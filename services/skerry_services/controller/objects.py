"""The object store, and the tickets by which nodes use it. Only this side has its credentials."""

import asyncio
import hashlib
import logging
import re
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from datetime import timedelta

import zstandard
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store

from skerry.errors import NotFoundError, PermissionDeniedError, UnavailableError, printable
from skerry.internal.v1.common_pb2 import StoredSnapshot, Ticket
from skerry.internal.v1.controller_pb2 import FetchSnapshot
from skerry_common import files, ids
from skerry_common.layout import SNAPSHOT_PREFIX
from skerry_common.settings import Settings
from skerry_common.tasks import KeyedLock
from skerry_store.snapshots import Snapshot

_KEY = re.compile(r"[a-z]+-[a-z0-9]+(\.[a-z0-9]+){2,3}")
_MAX_MANIFEST_BYTES = 1 << 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grant:
    organisation_id: str
    # The snapshot that it may write, if any, beside the shared ones that this stands on.
    snapshot_id: str
    # What it may read of the snapshots that users took.
    stems: frozenset[str] = frozenset()

    def may_write(self, stem: str) -> bool:
        return bool(self.snapshot_id) and (is_shared(stem) or instance_of(stem) == self.snapshot_id)

    def may_read(self, stem: str) -> bool:
        return stem in self.stems or is_shared(stem) or instance_of(stem) == self.snapshot_id


def stem_of(key: str) -> str:
    return key.rpartition(".")[0]


def instance_of(key: str) -> str:
    return key.partition(".")[0]


def is_shared(key: str) -> bool:
    """Whether it is a template's or a base snapshot's, which many sandboxes stand on."""
    return not ids.has_form(SNAPSHOT_PREFIX, instance_of(key))


def is_skerrys(path: str) -> bool:
    """Whatever else is kept in the same place is not Skerry's to copy or delete."""
    organisation_id, _, key = path.partition("/")
    return ids.has_form("org", organisation_id) and _KEY.fullmatch(key) is not None


def open_store(settings: Settings) -> ObjectStore:
    if settings.objects_folder:
        return LocalStore(settings.objects_folder)
    return S3Store.from_url(
        settings.object_store_url or "",
        client_options={"allow_http": True, "timeout": timedelta(minutes=5)},
        # The pauses add up to at least 5 s, for a store that restarts, and to less than 20 s, as a
        # guest that is being suspended stands still meanwhile.
        retry_config={
            "max_retries": 10,
            "backoff": {
                "init_backoff": timedelta(seconds=0.5),
                "max_backoff": timedelta(seconds=2),
            },
            "retry_timeout": timedelta(seconds=30),
        },
    )


class Objects:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.objects_folder
        self._store = open_store(settings)
        self._grants: dict[str, Grant] = {}
        self.uploads_ended: Counter[str] = Counter()
        # What a crash in the middle of a put left behind, which listings do not show.
        for staged in self._folder.glob("org-*/*#*") if self._folder else ():
            staged.unlink()
        # While an organisation's garbage is being deleted, none of its uploads may begin.
        self.gate = KeyedLock()

    @asynccontextmanager
    async def ticket(
        self, organisation_id: str, snapshot_id: str = "", stems: Collection[str] = ()
    ) -> AsyncIterator[Ticket]:
        """What it writes is safe from collection until the block ends."""
        id = secrets.token_hex(16)
        async with self.gate(organisation_id):
            self._grants[id] = Grant(organisation_id, snapshot_id, frozenset(stems))
        try:
            yield Ticket(id=id)
        finally:
            del self._grants[id]
            self.uploads_ended[organisation_id] += bool(snapshot_id)

    @asynccontextmanager
    async def fetching(self, snapshot: Snapshot) -> AsyncIterator[FetchSnapshot]:
        async with self.ticket(snapshot.organisation_id, stems=snapshot.stems) as ticket:
            stored = StoredSnapshot(snapshot_id=snapshot.id, sha256=snapshot.sha256)
            yield FetchSnapshot(ticket=ticket, snapshot=stored)

    def uploads(self) -> list[Grant]:
        return [grant for grant in self._grants.values() if grant.snapshot_id]

    def stems_of(self, ticket: Ticket, stored: StoredSnapshot) -> list[str]:
        """Whoever restores a snapshot may read its stems, so a node cannot name just any."""
        if not all(map(self._grants[ticket.id].may_read, stored.stems)):
            raise PermissionDeniedError("the node's snapshot stands on another sandbox's")
        return list(stored.stems)

    async def put(self, ticket: Ticket, key: str, content: bytes) -> None:
        path, stem = self._path(ticket, key), stem_of(key)
        if not self._grants[ticket.id].may_write(stem):
            raise PermissionDeniedError("this ticket is not for that snapshot")
        # Other sandboxes' snapshots stand on these, so no node may change one.
        if is_shared(key):
            if key.endswith(".manifest.json"):
                if await self._is_intact(ticket, key):
                    return
            elif key != f"{stem}.{(await asyncio.to_thread(hashlib.sha256, content)).hexdigest()}":
                raise PermissionDeniedError("that key does not end in its object's digest")
        with explaining():
            await self._store.put_async(path, content, use_multipart=False)
            if self._folder:
                # A folder, unlike S3, has promised nothing until it is told to.
                for each in (self._folder / path, (self._folder / path).parent, self._folder):
                    await asyncio.to_thread(files.sync, each)

    async def get(self, ticket: Ticket, key: str) -> bytes:
        path = self._path(ticket, key)
        grant = self._grants[ticket.id]
        if not grant.may_read(stem_of(key)):
            raise PermissionDeniedError("this ticket is not for that snapshot")
        # A writer looks for these in order to add them, and in some stores that makes the bucket.
        will_be_put = is_shared(key) and grant.may_write(stem_of(key))
        with explaining():
            try:
                return bytes(await (await self._store.get_async(path)).bytes_async())
            except FileNotFoundError as error:
                # S3 answers 404 for the whole bucket too, which says nothing of this object.
                if _s3_code(error) == "NoSuchBucket" and not will_be_put:
                    raise
                raise NotFoundError(f"there is no object {key}") from None

    async def keys(self, organisation_id: str) -> list[str]:
        with explaining():
            found = await self._store.list(f"{organisation_id}/").collect_async()
        return [each["path"].partition("/")[2] for each in found if is_skerrys(each["path"])]

    async def delete(self, organisation_id: str, keys: Collection[str]) -> None:
        if keys:
            with explaining():
                await self._store.delete_async([f"{organisation_id}/{key}" for key in keys])
                if self._folder:
                    await asyncio.to_thread(files.sync, self._folder / organisation_id)

    async def _is_intact(self, ticket: Ticket, key: str) -> bool:
        """By its frame's own checksum. A node wrote it, so it is not unpacked past a limit."""
        try:
            packed = await self.get(ticket, key)
            return 0 <= zstandard.frame_content_size(packed) <= _MAX_MANIFEST_BYTES and bool(
                zstandard.decompress(packed)
            )
        except (NotFoundError, zstandard.ZstdError):
            return False

    def _path(self, ticket: Ticket, key: str) -> str:
        if ticket.id not in self._grants or not _KEY.fullmatch(key):
            raise PermissionDeniedError("the ticket has ended, or the key is malformed")
        return f"{self._grants[ticket.id].organisation_id}/{key}"


def _s3_code(error: Exception) -> str:
    """The library passes on the server's XML unread."""
    found = re.search(r"<Code>([\w.]{1,64})</Code>", str(error))
    return found[1] if found else ""


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        cause = _s3_code(error) or printable(str(error).partition("\n")[0].rpartition(": ")[2], 200)
        _log.warning("the object store failed: %s", printable(str(error)))
        raise UnavailableError(
            f"the object store failed ({cause}); check its space, and object_store_url",
            "STORE_FAILED",
        ) from None
