"""The one path from recorded intent to the nodes. A call takes it at once, and so does repair."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tenacity import (
    retry,
    retry_if_exception,
    retry_if_exception_type,
    stop_after_attempt,
    wait_fixed,
)

from skerry.errors import SkerryError, UnavailableError, from_parts, printable
from skerry.internal.v1 import controller_pb2 as pb
from skerry.v1.sandbox_pb2 import Deadline
from skerry_common import telemetry
from skerry_common.tasks import KeyedLock, all_settled, in_background
from skerry_services.controller import resync
from skerry_services.controller.collector import Collector
from skerry_services.controller.fleet import Fleet, NodeLostError, Session, is_away, is_passing
from skerry_services.controller.objects import Objects
from skerry_services.controller.offers import Offers
from skerry_services.controller.starter import Starter
from skerry_services.controller.steps import Steps
from skerry_store import alarms, nodes, operations, sandboxes
from skerry_store.database import Database
from skerry_store.lifecycle import HAS_VM, State, Verb
from skerry_store.operations import Arguments
from skerry_store.sandboxes import Heads, Sandbox
from skerry_store.timers import Alarm, Chore, next_alarm

_REPAIR_INTERVAL_SECONDS = 2
_TIMER_INTERVAL_SECONDS = 0.5
_BATCH = 100
_LEAVING_SECONDS = 60
# After a timer's operation has failed.
_SNOOZE = timedelta(seconds=30)
_VERBS = {Chore.PAUSE: Verb.PAUSE, Chore.SUSPEND: Verb.SUSPEND, Chore.DELETE: Verb.EXPIRE}

_log = logging.getLogger(__name__)
_once_more_if_node_lost = retry(
    retry=retry_if_exception_type(NodeLostError), stop=stop_after_attempt(2), reraise=True
)


class Reconciler:
    def __init__(self, database: Database, objects: Objects) -> None:
        self._database = database
        self._objects = objects
        self._fleet = Fleet()
        self._starter = Starter(database, self._fleet, objects)
        self.collector = Collector(database, objects, self._fleet)
        self.offers = Offers(database, self._fleet, objects)
        self._turn = KeyedLock()
        self._node_turn = KeyedLock()

    async def reconcile(self, id: str) -> None:
        """How each thing ended is left in its row, so every caller that waited learns the same."""
        async with self._turn(id):
            sandbox = await sandboxes.get(self._database, id)
            if sandbox.state == State.CREATING:
                await self._create(sandbox)
                if not await operations.next_for(self._database, id):
                    return
            await self._work_through(id)

    async def repair(self) -> None:
        """Takes up what a crash or an outage left half-done."""

        async def stuck() -> list[str]:
            limits = self._database, _REPAIR_INTERVAL_SECONDS, _BATCH
            return [*await sandboxes.unsettled(*limits), *await operations.waiting(*limits)]

        await self._keep_visiting(stuck, self.reconcile, _REPAIR_INTERVAL_SECONDS)

    async def keep_time(self) -> None:
        await self._keep_visiting(
            lambda: alarms.due(self._database, 10 * _BATCH), self._ring, _TIMER_INTERVAL_SECONDS
        )

    async def see_off(self, node: str) -> None:
        """Suspends all that the node runs. If one fails, the node stays, and gets work again."""
        session = await self._fleet.session(node)
        session.is_leaving = True

        async def suspend(id: str) -> None:
            operation = await operations.submit(self._database, id, Verb.SUSPEND, Arguments())
            await self.reconcile(id)
            failure = (await operations.get(self._database, operation.id)).failure
            if failure and (await sandboxes.get(self._database, id)).state in HAS_VM:
                code, reason, cause = failure
                raise from_parts(code, reason, f"sandbox {id} was not suspended: {cause}")

        try:
            awake = HAS_VM | {State.CREATING, State.RESUMING}
            while left := [
                s for s in await sandboxes.on_node(self._database, node) if s.state in awake
            ]:
                await all_settled(*(suspend(sandbox.id) for sandbox in left))
        except BaseException:
            session.is_leaving = False
            raise
        # Whoever was stopping it may have been stopped in turn.
        asyncio.get_running_loop().call_later(
            _LEAVING_SECONDS, setattr, session, "is_leaving", False
        )

    async def admit(self, hello: pb.Hello) -> Session:
        """Brings the records in line with a node's hello, before it is given any work."""
        name = hello.node.name
        async with self._node_turn(name):
            # An earlier stream from this node may not have been seen to die yet.
            self._fleet.drop(name)
            session = Session(hello, self._fleet.note_more_room)
            recorded = await sandboxes.on_node(self._database, name)
            differences = resync.compare(recorded, hello.sandboxes)
            for sandbox, failure in differences.died:
                await sandboxes.mark_died(
                    self._database, sandbox.id, name, sandbox.generation, printable(failure)
                )
            for report in hello.sandboxes:
                if not report.failure:
                    session.reserve(report.sandbox_id, report.memory_mib)
            await nodes.mark_connected(self._database, hello.node, hello.dataplane_address)
            self._fleet.add(session)
        for id in differences.stale:
            in_background(_remove_from(session, id))
        self.collector.run_soon()
        _log.info("node %s joined with %d sandboxes", name, len(hello.sandboxes))
        return session

    async def dismiss(self, session: Session) -> None:
        name = session.node.name
        async with self._node_turn(name):
            if self._fleet.get(name) is session:
                _log.warning("node %s left", name)
                self._fleet.drop(name)
                # Without its database the controller ends, and the next one corrects the record.
                with suppress(UnavailableError):
                    await nodes.mark_disconnected(self._database, name)

    async def note(self, session: Session, report: pb.SandboxReport) -> None:
        if report.failure:
            id, failure = report.sandbox_id, printable(report.failure)
            session.release(id)
            await sandboxes.mark_died(
                self._database, id, session.node.name, report.generation, failure
            )

    async def _keep_visiting(
        self,
        find: Callable[[], Awaitable[list[str]]],
        visit: Callable[[str], Coroutine[Any, Any, None]],
        interval_seconds: float,
    ) -> None:
        while True:
            await asyncio.sleep(interval_seconds)
            try:
                for id in set(await find()):
                    if not self._turn.is_held(id):
                        in_background(visit(id))
            except UnavailableError as error:
                _log.warning("%s", error)

    # A node that stays away has been waited for already.
    @retry(
        retry=retry_if_exception(lambda error: is_passing(error) and not is_away(error)),
        stop=stop_after_attempt(3),
        wait=wait_fixed(0.2),
        reraise=True,
    )
    async def _work_through(self, id: str) -> None:
        """Its queue of operations, and whatever its node has yet to hear of."""
        while True:
            sandbox = await sandboxes.get(self._database, id)
            operation = await operations.next_for(self._database, id)
            if sandbox.state == State.SUSPENDED and sandbox.is_resident:
                await self._remove(sandbox, "it was suspended")
                await sandboxes.mark_released(self._database, id)
            elif operation:
                parts = self._database, self._fleet, self._objects, self._starter
                await Steps(*parts, sandbox, operation).run()
                self.collector.run_soon()
            else:
                break
        if sandbox.state == State.DELETING:
            await self._starter.mounts.detach(sandbox)
            await self._remove(sandbox, "")
            await sandboxes.mark_deleted(self._database, id)
            if sandbox.disk_snapshot or sandbox.spec.volumes:
                self.collector.run_soon()
        elif sandbox.state in HAS_VM:
            await self._starter.update(sandbox)

    async def _ring(self, id: str) -> None:
        async with self._turn(id):
            sandbox, now = await sandboxes.get(self._database, id), datetime.now(UTC)
            alarm = next_alarm(sandbox.spec.timers, sandbox.state, sandbox.times, now)
            if alarm is None or alarm.time > now:
                return await alarms.mark_due(self._database, sandbox, alarm.time if alarm else None)
            # If this is cut short or fails, it is tried again then.
            await alarms.mark_due(self._database, sandbox, now + _SNOOZE)
            if alarm.chore == Chore.END_LIFE:
                await sandboxes.mark_deleting(self._database, id, "")
            elif not await operations.next_for(self._database, id):
                await operations.submit(self._database, id, *_operation_for(alarm, sandbox))
            return await self._work_through(id)

    async def _create(self, sandbox: Sandbox) -> None:
        heads = Heads(sandbox.memory_snapshot, sandbox.disk_snapshot)
        self.offers.note_accepted(sandbox.id)
        try:
            placed = sandbox if sandbox.node else await self._place(sandbox, heads)
            if placed is None:
                return
            await _once_more_if_node_lost(self._starter.start)(placed, placed.spec, heads)
        except SkerryError as error:
            await sandboxes.mark_start_failed(self._database, sandbox.id, error)
        else:
            await sandboxes.mark_running(self._database, placed)

    async def _place(self, sandbox: Sandbox, heads: Heads) -> Sandbox | None:
        """Nothing, if the sandbox was deleted meanwhile."""
        with telemetry.span("place") as span:
            session, generation = await self._starter.choose(sandbox, sandbox.spec, heads), None
            # Reserved before anything is awaited, so concurrent creates cannot share the memory.
            session.reserve(sandbox.id, sandbox.spec.memory_mib)
            node = session.node
            span.set_attribute("skerry.node", node.name)
            try:
                generation = await sandboxes.mark_placed(
                    self._database, sandbox.id, node.name, node.vmm
                )
            finally:
                if generation is None:
                    session.release(sandbox.id)
            return (
                None
                if generation is None
                else replace(sandbox, node=node.name, generation=generation)
            )

    async def _remove(self, sandbox: Sandbox, cause: str) -> None:
        if sandbox.node and sandbox.is_resident:
            await _remove_from(await self._fleet.session(sandbox.node), sandbox.id, cause)


async def _remove_from(session: Session, id: str, cause: str = "") -> None:
    await session.send(pb.Command(remove=pb.RemoveSandbox(sandbox_id=id, cause=cause)))
    session.release(id)


def _operation_for(alarm: Alarm, sandbox: Sandbox) -> tuple[Verb, Arguments]:
    if alarm.chore == Chore.END_RUN:
        disk_only = sandbox.spec.timers.deadline_action == Deadline.ACTION_SUSPEND_DISK
        return Verb.SUSPEND, Arguments(disk_only=disk_only)
    if alarm.chore in _VERBS:
        return _VERBS[alarm.chore], Arguments(idle_seconds=alarm.seconds)
    return Verb.CHECKPOINT, Arguments(
        scheduled=True, disk_only=alarm.chore == Chore.DISK_CHECKPOINT
    )
