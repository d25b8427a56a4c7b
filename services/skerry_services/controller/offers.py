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

    def offer(self, kind: pb.SlotKind) -> pb.OfferSlotResponse:
        stock = [
            (each.candidate(""), [s for s in each.slots.values() if s.id not in self._offered])
            for each in self._fleet.connected()
            if not each.is_leaving
        ]
        id = placement.choose_slot(kind, stock)
        if (session := self._holder(id)) is None:
            return pb.OfferSlotResponse()
        session.reserve(_hold_for(id), kind.shape.memory_mib)
        self._offered[id] = asyncio.get_running_loop().call_later(_LAPSE_SECONDS, self._lapse, id)
        return pb.OfferSlotResponse(slot_id=id, node=session.node.name, vmm=session.node.vmm)

    def take_back(self, id: str) -> None:
        if offer := self._offered.pop(id, None):
            offer.cancel()
            for session in self._fleet.connected():
                session.release(_hold_for(id))

    def note_accepted(self, id: str) -> None:
        """A sandbox has that id. The offer may have been an earlier controller's."""
        self.take_back(id)
        if session := self._holder(id):
            session.reserve(id, session.slots.pop(id).kind.shape.memory_mib)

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

    def _holder(self, id: str) -> Session | None:
        return next((each for each in self._fleet.connected() if id in each.slots), None)

    def _lapse(self, id: str) -> None:
        self.take_back(id)
        if session := self._holder(id):
            del session.slots[id]
            in_background(session.send(pb.Command(discard=pb.DiscardSlot(slot_id=id))))


def _hold_for(id: str) -> str:
    """Apart from its sandbox's own reservation, which the end of an offer must never release."""
    return f"offer of {id}"
