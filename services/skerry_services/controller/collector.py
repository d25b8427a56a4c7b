"""Deletes the snapshots that nothing refers to: their rows, their objects, and nodes' copies.

Each pass lists first, then looks at the uploads in progress, and reads the database last. An upload
is recorded before its ticket ends, so whatever was listed is seen by one of the other two if it is
wanted.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection

from skerry.errors import SkerryError
from skerry.internal.v1 import controller_pb2 as pb
from skerry_common.tasks import all_settled, wait_for_event
from skerry_services.controller.fleet import Fleet
from skerry_services.controller.objects import Objects, instance_of, is_shared, stem_of
from skerry_store import operations, snapshots
from skerry_store.database import Database

_INTERVAL_SECONDS = 600
_REST_SECONDS = 5
_NODE_SECONDS = 300

_log = logging.getLogger(__name__)


def garbage(keys: Collection[str], in_use: set[str], uploading: set[str]) -> list[str]:
    """An upload may come to stand on any template or base snapshot, so it keeps all of those."""

    def is_wanted(key: str) -> bool:
        return (
            stem_of(key) in in_use
            or instance_of(key) in uploading
            or (is_shared(key) and bool(uploading))
        )

    return [key for key in keys if not is_wanted(key)]


class Collector:
    def __init__(self, database: Database, objects: Objects, fleet: Fleet) -> None:
        self._database = database
        self._objects = objects
        self._fleet = fleet
        self._is_wanted = asyncio.Event()

    def run_soon(self) -> None:
        self._is_wanted.set()

    async def keep_collecting(self) -> None:
        while True:
            await wait_for_event(self._is_wanted, _INTERVAL_SECONDS)
            await asyncio.sleep(_REST_SECONDS)
            self._is_wanted.clear()
            try:
                await operations.expire(self._database)
                await snapshots.delete_unused(self._database)
                for organisation_id in await snapshots.organisations(self._database):
                    await self._collect(organisation_id)
                async with asyncio.timeout(_NODE_SECONDS):
                    await self._prune()
            except (SkerryError, TimeoutError) as error:
                _log.warning("garbage is left for later: %s", error)
                self.run_soon()

    async def _collect(self, organisation_id: str) -> None:
        ended = self._objects.uploads_ended[organisation_id]
        keys = await self._objects.keys(organisation_id)
        async with self._objects.gate(organisation_id):
            grants = self._objects.uploads()
            uploading = {
                each.snapshot_id for each in grants if each.organisation_id == organisation_id
            }
            # The listing may have some of a template's objects, and not the manifest that followed.
            if ended != self._objects.uploads_ended[organisation_id]:
                uploading.add("")
            in_use = await snapshots.stems_in_use(self._database, organisation_id)
            doomed = garbage(keys, in_use, uploading)
            # A manifest that exists is taken to have all of its objects, so those go first.
            first = {key for key in doomed if stem_of(key).endswith(".manifest")}
            async with self._database.transaction() as transaction:
                await snapshots.hold_off_backups(transaction)
                await self._objects.delete(organisation_id, first)
                await self._objects.delete(organisation_id, set(doomed) - first)

    async def _prune(self) -> None:
        """Only the nodes that hold garbage hear of it."""
        holders = self._fleet.index.snapshots
        held = list(holders)
        uploading = {grant.snapshot_id for grant in self._objects.uploads()}
        doomed = defaultdict[str, list[str]](list)
        for id in set(held) - uploading - await snapshots.existing(self._database, held):
            for name in holders.all(id):
                doomed[name].append(id)
        await all_settled(
            *(
                session.send(pb.Command(prune=pb.PruneSnapshots(snapshot_ids=theirs)))
                for name, theirs in doomed.items()
                if (session := self._fleet.get(name))
            )
        )
