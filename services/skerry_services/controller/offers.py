"""Hands out the nodes' slots to creates, each to one at a time."""

import asyncio
import logging

from skerry.errors import UnavailableError
from skerry.internal.v1 import controller_pb2 as pb
from skerry_common.tasks import all_settled, in_background
from skerry_services.controller import placement
from skerry_services.controller.fleet import Fleet, Session
from skerry_services.controller.objects import Objects
from skerry_store import nodes, snapshots
from skerry_store.database import Database

# Then its id may be that of a sandbox which never came for it, so it is not offered again.
_LAPSE_SECONDS = 5
_COUNT_INTERVAL_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Offers:
    def __init__(self, database: Database, fleet: Fleet, objects: Objects) -> None:
        self._database = database
        self._fleet = fleet
        self._objects = objects
        self._offered: dict[str, asyncio.TimerHandle] = {}

    def offer(self, kind: pb.SlotKind) -> str:
        """Returns a slot's id, or an empty one."""
        stock = [
            (
                session.candidate(""),
                [s for s in session.slots.values() if s.id not in self._offered],
            )
            for session in self._fleet.connected()
            if not session.is_leaving
        ]
        id = placement.choose_slot(kind, stock)
        if id:
            self._offered[id] = asyncio.get_running_loop().call_later(
                _LAPSE_SECONDS, self._lapse, id
            )
        return id

    def take_back(self, id: str) -> None:
        if lapse := self._offered.pop(id, None):
            lapse.cancel()

    async def renew(self, change: pb.RenewSlotsRequest) -> None:
        snapshot = await snapshots.get(self._database, change.kind.snapshot_id)

        async def renew_on(session: Session) -> None:
            async with self._objects.fetching(snapshot) as content:
                await session.send(pb.Command(renew=pb.RenewPools(change=change, content=content)))

        await all_settled(
            *(
                renew_on(session)
                for session in self._fleet.connected()
                if session.fingerprint == snapshot.fingerprint
                and any(s.kind.snapshot_id in change.replaced for s in session.slots.values())
            )
        )

    async def keep_counts_recorded(self) -> None:
        """Not at each change, which would add a commit to every create."""
        while True:
            await asyncio.sleep(_COUNT_INTERVAL_SECONDS)
            for session in self._fleet.connected():
                count = sum(slot.is_warm for slot in session.slots.values())
                if count != session.node.warm_slots:
                    try:
                        await nodes.mark_warm_slots(self._database, session.node.name, count)
                        session.node.warm_slots = count
                    except UnavailableError as error:
                        _log.warning("%s", error)

    def _lapse(self, id: str) -> None:
        del self._offered[id]
        for session in self._fleet.connected():
            if session.slots.pop(id, None):
                in_background(session.send(pb.Command(discard=pb.DiscardSlot(slot_id=id))))
