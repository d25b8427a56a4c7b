"""Nodes as they come, go, are lost and come back, and what each of those means for the records."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from skerry.errors import SkerryError, UnavailableError, printable
from skerry.internal.v1 import controller_pb2 as pb
from skerry_common import logs
from skerry_common.tasks import KeyedLock, all_settled, in_background
from skerry_services.controller import liveness, resync
from skerry_services.controller.fleet import Fleet, Session
from skerry_services.controller.leadership import Lead
from skerry_store import nodes, sandboxes, stranded
from skerry_store.database import Database
from skerry_store.lifecycle import HAS_VM, State

_WATCH_SECONDS = 0.5
# A node that does not read its stream is sent no more leases.
_MAX_UNSENT = 1000

_log = logging.getLogger(__name__)


class Roster:
    def __init__(
        self, database: Database, fleet: Fleet, lead: Lead, on_arrival: Callable[[str], None]
    ) -> None:
        self.liveness = liveness.Liveness()
        self._database = database
        self._fleet = fleet
        self._lead = lead
        self._on_arrival = on_arrival
        self._turn = KeyedLock()
        # A lease would let a stale copy reach the network again.
        self._free_of_stale: WeakSet[Session] = WeakSet()

    async def take_over(self) -> None:
        """Before any node is let in, or any call."""
        await nodes.mark_all_disconnected(self._database)
        names = await nodes.not_lost(self._database)
        self.liveness.expect(names, time.monotonic())
        self._fleet.expect(names)

    async def admit(self, hello: pb.Hello) -> Session:
        """Brings the records in line with a node's hello, before it is given any work."""
        name = hello.node.name
        logs.note(node=name)
        async with self._turn(name):
            self.liveness.hear(name, time.monotonic())
            # An earlier stream from this node may not have been seen to die yet.
            self._fleet.drop(name)
            self._fleet.expect([name])
            session = Session(hello)
            corrections = await self._take_back(hello)
            recorded = await sandboxes.on_node(self._database, name)
            differences = resync.compare(recorded, hello.sandboxes)
            for sandbox, failure in differences.died:
                await sandboxes.mark_died(
                    self._database, sandbox.id, name, sandbox.generation, printable(failure)
                )
            for report in hello.sandboxes:
                if not report.failure:
                    session.reserve(report.sandbox_id, report.memory_mib)
            session.is_leaving = await nodes.mark_connected(
                self._database, hello.node, hello.fingerprint, hello.dataplane_address
            )
            self._fleet.add(session)
        for command in (*corrections, *map(_pausing, differences.unwanted)):
            in_background(session.send(command))
        if differences.stale:
            in_background(self._remove_stale(session, set(differences.stale)))
        else:
            self._free_of_stale.add(session)
        self._on_arrival(name)
        _log.info("node %s joined with %d sandboxes", name, len(hello.sandboxes))
        return session

    async def dismiss(self, session: Session) -> None:
        name = session.node.name
        async with self._turn(name):
            if self._fleet.get(name) is session:
                _log.warning("node %s left", name)
                self._fleet.drop(name)
                self._fleet.expect([name])
                # Without its database the controller ends, and the next one corrects the record.
                with suppress(UnavailableError):
                    # One that was frozen and replaced would speak of a node that has moved on.
                    if self._lead.is_certain:
                        await nodes.mark_disconnected(self._database, name)

    async def note(self, session: Session, report: pb.SandboxReport) -> None:
        if report.failure:
            id, failure = report.sandbox_id, printable(report.failure)
            session.release(id)
            await sandboxes.mark_died(
                self._database, id, session.node.name, report.generation, failure
            )

    def answer(self, session: Session, heartbeat: pb.Heartbeat) -> None:
        name, now = session.node.name, time.monotonic()
        if self._fleet.get(name) is session:
            self.liveness.hear(name, now)
            if session in self._free_of_stale and session.outbox.qsize() < _MAX_UNSENT:
                end_time = liveness.lease_end(heartbeat.time, now, self._lead.confirmed_time)
                session.outbox.put_nowait(pb.Command(lease=pb.NodeLease(end_time=end_time)))

    def doubtful(self) -> set[str]:
        return self.liveness.doubtful(self._lead.confirmed_time)

    async def keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                for name in self.liveness.silent(self._lead.confirmed_time):
                    await self._lose(name)
            except UnavailableError as error:
                _log.warning("%s", error)

    async def _lose(self, name: str) -> None:
        async with self._turn(name):
            if self.liveness.is_silent(name, self._lead.confirmed_time):
                self._fleet.drop(name)
                async with self._database.transaction() as transaction:
                    await nodes.mark_lost(transaction, name)
                    count = await stranded.mark_lost(transaction, name)
                self.liveness.forget(name)
                _log.warning(
                    "node %s is lost, with %d sandboxes awake", name, count, extra={"node": name}
                )

    async def _take_back(self, hello: pb.Hello) -> list[pb.Command]:
        """The commands undo whatever pause or unpause the loss cut short."""
        reports, commands = {report.sandbox_id: report for report in hello.sandboxes}, []
        async with self._database.transaction() as transaction:
            for each in await stranded.mark_returned(transaction, hello.node.name):
                if each.state != State.FAILED or each.lost_state not in HAS_VM:
                    continue
                if failure := resync.failure_of(each.generation, reports.get(each.id)):
                    await sandboxes.mark_failure(transaction, each.id, printable(failure))
                else:
                    is_paused = each.lost_state == State.PAUSED
                    await sandboxes.mark_found(transaction, each.id, is_paused=is_paused)
                    commands.append(_pausing(each.id) if is_paused else _unpausing(each.id))
        return commands

    async def _remove_stale(self, session: Session, ids: set[str]) -> None:
        name, is_retry = session.node.name, False
        while self._fleet.get(name) is session:
            try:
                if is_retry:
                    # One that was placed there again has replaced its stale copy.
                    ids -= {each.id for each in await sandboxes.on_node(self._database, name)}
                await all_settled(*(remove_from(session, id) for id in ids))
                self._free_of_stale.add(session)
                return
            except SkerryError as error:
                _log.warning("node %s still has stale copies: %s", name, error)
            is_retry = True
            await asyncio.sleep(1)


def _pausing(id: str) -> pb.Command:
    return pb.Command(pause=pb.PauseSandbox(sandbox_id=id))


def _unpausing(id: str) -> pb.Command:
    return pb.Command(unpause=pb.UnpauseSandbox(sandbox_id=id))


async def remove_from(session: Session, id: str, cause: str = "") -> None:
    await session.send(pb.Command(remove=pb.RemoveSandbox(sandbox_id=id, cause=cause)))
    session.release(id)
