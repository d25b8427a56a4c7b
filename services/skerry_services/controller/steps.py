"""Carries out one operation.

Each step on a node can be repeated, and an operation's outcome is committed with its change of
state. So after any crash the operation is simply run again from the top.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from skerry import errors
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1.common_pb2 import ChangeMarks, IdleCondition, StoredSnapshot
from skerry_common import ids
from skerry_common.layout import SNAPSHOT_PREFIX
from skerry_services.controller.fleet import Fleet, Session, is_passing
from skerry_services.controller.objects import Objects
from skerry_services.controller.starter import Starter
from skerry_store import alarms, checkpoints, lifecycle, operations, sandboxes, snapshots, stranded
from skerry_store.database import Database
from skerry_store.lifecycle import HAS_VM, State, Verb
from skerry_store.operations import Operation
from skerry_store.sandboxes import Heads, Sandbox, Spec
from skerry_store.snapshots import Snapshot
from skerry_store.volumes import as_clones

_log = logging.getLogger(__name__)


class Steps:
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        objects: Objects,
        starter: Starter,
        sandbox: Sandbox,
        operation: Operation,
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._objects = objects
        self._starter = starter
        self._sandbox = sandbox
        self._operation = operation
        self._asked = operation.arguments
        self._has_begun = operation.has_begun

    async def run(self) -> None:
        """Raises only if the operation is left to be run again."""
        sandbox, verb = self._sandbox, self._operation.verb
        try:
            if sandbox.is_stranded and (self._has_begun or self._needs_its_node):
                await self._give_up()
            elif lifecycle.has_work(verb, sandbox.state, sandbox.id):
                await getattr(self, f"_{verb}")()
            else:
                await operations.mark_done(self._database, self._operation.id)
        except errors.SkerryError as error:
            if self._has_begun and is_passing(error):
                raise
            await operations.mark_failed(self._database, self._operation.id, error)
            if self._asked.scheduled:
                # It waits for its next turn, or it would stand in the way of the idle timers.
                _log.warning("a scheduled checkpoint of %s failed: %s", sandbox.id, error)
                await alarms.mark_schedule_kept(self._database, sandbox.id, self._asked.disk_only)

    async def _pause(self) -> None:
        if await self._hold():
            async with self._finishing() as transaction:
                await sandboxes.mark_paused(transaction, self._sandbox.id, is_paused=True)

    async def _suspend(self) -> None:
        disk_only = self._asked.disk_only
        if disk_only and self._sandbox.state == State.RUNNING:
            # On a second run the guest may be stopped already, after its flush.
            await self._flush(is_needed=not self._has_begun)
        if not await self._hold():
            return
        async with self._stopping(disk_only) as transaction:
            if disk_only:
                await sandboxes.mark_memory_dropped(transaction, self._sandbox.id)
            await sandboxes.mark_suspended(transaction, self._sandbox)
            await self._mark_done(transaction)

    async def _expire(self) -> None:
        if self._sandbox.state not in HAS_VM or await self._hold():
            async with self._finishing() as transaction:
                await sandboxes.mark_deleting(transaction, self._sandbox.id, "")

    async def _resume(self) -> None:
        sandbox = self._sandbox
        if sandbox.state != State.PAUSED:
            heads = Heads(sandbox.memory_snapshot, sandbox.disk_snapshot)
            return await self._replace(sandbox.spec, heads)
        # Its node may have been away when its policy or its project's ceiling was lowered.
        await self._starter.update(sandbox)
        await self._send(pb.Command(unpause=pb.UnpauseSandbox(sandbox_id=sandbox.id)))
        if sandbox.egress_version > 1:
            # While it was paused, its guest could not be given the placeholders of new secrets.
            await self._starter.update(replace(sandbox, applied_egress_version=0))
        async with self._finishing() as transaction:
            return await sandboxes.mark_paused(transaction, sandbox.id, is_paused=False)

    async def _reboot(self) -> None:
        sandbox, asked = self._sandbox, self._asked
        sizes = {name: getattr(asked, name) for name in ("vcpus", "memory_mib", "disk_mib")}
        spec = replace(sandbox.spec, **{name: size for name, size in sizes.items() if size})
        if spec.disk_mib < sandbox.spec.disk_mib:
            raise errors.InvalidArgumentError(
                f"disk_mib cannot be {spec.disk_mib}; a disk only grows, and this one has "
                f"{sandbox.spec.disk_mib}",
                "OUT_OF_LIMITS",
            )
        if sandbox.state == State.RUNNING:
            await self._flush(is_needed=False)
        await self._replace(
            spec, Heads(None, sandbox.disk_snapshot) if self._was_suspended else None
        )

    async def _rollback(self) -> None:
        await self._replace(*await self._start_from(self._operation.snapshot_id or ""))

    async def _checkpoint(self) -> None:
        sandbox, asked = self._sandbox, self._asked
        if (
            asked.name
            and not asked.takes_name
            and await checkpoints.find(self._database, sandbox.project_id, asked.name, sandbox.id)
        ):
            raise errors.AlreadyExistsError(
                f"sandbox {sandbox.id} already has a checkpoint named {asked.name!r}; delete it or "
                "choose another name",
                "NAME_TAKEN",
            )
        marks = (
            await self._flush(is_needed=asked.disk_only) if sandbox.state == State.RUNNING else None
        )
        # A guest's counters begin again with each VM.
        cpu_mark, disk_mark = (
            (f"{sandbox.generation}/{count}" for count in (marks.cpu, marks.disk))
            if marks
            else ("", "")
        )
        is_needless = sandbox.state != State.RUNNING or await self._is_unchanged(
            cpu_mark, disk_mark
        )
        if asked.scheduled and is_needless:
            async with self._finishing() as transaction:
                return await alarms.mark_schedule_kept(transaction, sandbox.id, asked.disk_only)
        async with self._present_state(asked.disk_only) as (transaction, result):
            draft = checkpoints.Draft(
                project_id=sandbox.project_id,
                sandbox_id=sandbox.id,
                name=asked.name,
                snapshot_id=result.snapshot.snapshot_id,
                disk_only=asked.disk_only,
                scheduled=asked.scheduled,
                cpu_mark=cpu_mark,
                disk_mark=disk_mark,
                stored_bytes=result.snapshot.added_bytes,
                freeze_seconds=result.freeze_seconds,
            )
            if asked.name and asked.takes_name:
                await checkpoints.mark_unnamed(transaction, sandbox.project_id, asked.name)
            made = await checkpoints.insert(transaction, draft)
            if asked.scheduled:
                timers = sandbox.spec.timers
                kept = timers.disk_kept if asked.disk_only else timers.full_kept
                await checkpoints.retain(transaction, sandbox.id, asked.disk_only, kept)
                await alarms.mark_schedule_kept(transaction, sandbox.id, asked.disk_only)
            return await self._mark_done(transaction, [made])

    async def _fork(self) -> None:
        async def beget(transaction: Database, spec: Spec, heads: Heads) -> None:
            spec = replace(spec, name=None, checkpoint=None, volumes=as_clones(spec.volumes))
            children = [
                await sandboxes.insert(transaction, self._sandbox, spec, heads) or ""
                for _ in range(self._asked.count)
            ]
            await self._mark_done(transaction, children)

        if given := self._operation.snapshot_id:
            start = await self._start_from(given)
            async with self._database.transaction() as transaction:
                await self._claim(transaction)
                return await beget(transaction, *start)
        if self._sandbox.state == State.RUNNING:
            await self._flush(is_needed=False)
        async with self._present_state(disk_only=False) as (transaction, result):
            id = result.snapshot.snapshot_id
            return await beget(transaction, self._sandbox.spec, Heads(id, id))

    @property
    def _was_suspended(self) -> bool:
        """When this operation began, which on a second run its state no longer says."""
        return self._sandbox.is_stored or self._asked.was_suspended

    @property
    def _needs_its_node(self) -> bool:
        verb = self._operation.verb
        return not (self._operation.snapshot_id or verb in (Verb.EXPIRE, Verb.RESTORE))

    async def _give_up(self) -> None:
        """Its node was lost before this could begin, or in the middle of it."""
        sandbox, node = self._sandbox, self._sandbox.node or ""
        error = errors.FailedPreconditionError(
            f"the {self._operation.verb} of sandbox {sandbox.id} cannot be done, as "
            f"{stranded.cause(node)}; roll it back to a checkpoint, or wait for the node",
            "NODE_LOST",
        )
        async with self._database.transaction() as transaction:
            if sandbox.state == State.RESUMING:
                await self._mark_not_started(transaction, sandbox, stranded.cause(node))
            await operations.mark_failed(transaction, self._operation.id, error)

    async def _mark_not_started(self, transaction: Database, sandbox: Sandbox, cause: str) -> None:
        if self._was_suspended:
            await sandboxes.mark_suspended(transaction, sandbox, again=True)
        else:
            placement = sandbox.node or "", sandbox.generation
            await sandboxes.mark_died(transaction, sandbox.id, *placement, cause)

    async def _choose(self, sandbox: Sandbox, spec: Spec, heads: Heads | None) -> Session:
        return await self._starter.choose(sandbox, spec, heads)

    async def _start_from(self, snapshot_id: str) -> tuple[Spec, Heads]:
        snapshot = await snapshots.get(self._database, snapshot_id)
        sizes = {name: getattr(snapshot, name) for name in ("vcpus", "memory_mib", "disk_mib")}
        heads = Heads(None if self._asked.cold_boot else snapshot_id, snapshot_id)
        return replace(self._sandbox.spec, **sizes), heads

    async def _replace(self, spec: Spec, heads: Heads | None) -> None:
        """Gives the sandbox a new VM. Whatever can be checked is, before the old one is touched."""
        sandbox, was_suspended = self._sandbox, self._was_suspended
        if sandbox.state != State.RESUMING:
            if heads and heads.disk_snapshot:
                likely = await self._choose(sandbox, spec, heads)
                await self._starter.fetch(likely, heads.disk_snapshot)
            session = await self._choose(sandbox, spec, heads)
            session.reserve(sandbox.id, spec.memory_mib)
            try:
                async with self._database.transaction() as transaction:
                    await self._claim(transaction, was_suspended)
                    await sandboxes.mark_resuming(
                        transaction, sandbox, spec, session.node.name, session.node.vmm
                    )
            except errors.ResourceExhaustedError:
                # Its project's quota has no room for that, so it keeps the VM that it has, if any.
                if sandbox.state in HAS_VM:
                    session.reserve(sandbox.id, sandbox.spec.memory_mib)
                else:
                    session.release(sandbox.id)
                raise
            sandbox = await sandboxes.get(self._database, sandbox.id)
            if sandbox.state != State.RESUMING:
                session.release(sandbox.id)
                raise lifecycle.refusal(self._operation.verb, sandbox.state, sandbox.id)
        try:
            await self._starter.start(sandbox, spec, heads)
        except errors.SkerryError as error:
            if not is_passing(error):
                async with self._database.transaction() as transaction:
                    await self._mark_not_started(transaction, sandbox, str(error))
                    await operations.mark_failed(transaction, self._operation.id, error)
            raise
        async with self._finishing() as transaction:
            now = heads or Heads(None, sandbox.disk_snapshot)
            await sandboxes.mark_replaced(transaction, sandbox.id, spec, now)
            await sandboxes.mark_running(transaction, sandbox)

    async def _hold(self) -> bool:
        """Pauses the VM. False if a timer asked and it turns out to be in use, which ends this."""
        sandbox, pause = self._sandbox, pb.PauseSandbox(sandbox_id=self._sandbox.id)
        if self._asked.idle_seconds:
            count_detached = sandbox.spec.timers.count_detached
            pause.only_if.CopyFrom(
                IdleCondition(seconds=self._asked.idle_seconds, count_detached=count_detached)
            )
        activity = (await self._send(pb.Command(pause=pause))).activity
        if self._asked.idle_seconds:
            used = datetime.now(UTC) - timedelta(seconds=activity.idle_seconds)
            await alarms.mark_active(
                self._database,
                sandbox.id,
                max(used, sandbox.active_time),
                is_due=not activity.is_paused,
            )
        if not activity.is_paused:
            await operations.mark_done(self._database, self._operation.id)
        return activity.is_paused

    async def _flush(self, *, is_needed: bool) -> ChangeMarks | None:
        try:
            return (
                await self._send(pb.Command(flush=pb.FlushSandbox(sandbox_id=self._sandbox.id)))
            ).marks
        except errors.SkerryError as error:
            if is_needed or is_passing(error):
                raise
            return None

    async def _is_unchanged(self, cpu_mark: str, disk_mark: str) -> bool:
        disk_only = self._asked.disk_only
        last = await checkpoints.latest(self._database, self._sandbox.id, full=not disk_only)
        if last is None or not disk_mark:
            return False
        return last.disk_mark == disk_mark and (disk_only or last.cpu_mark == cpu_mark)

    @asynccontextmanager
    async def _present_state(
        self, disk_only: bool
    ) -> AsyncIterator[tuple[Database, pb.CommandResult]]:
        """A suspended sandbox has its snapshot already, and a failed one has only its disk."""
        sandbox = self._sandbox
        if (sandbox.state == State.FAILED or sandbox.is_disk_only) and not disk_only:
            raise lifecycle.refusal("a snapshot of its memory", sandbox.state, sandbox.id)
        if sandbox.is_stored:
            async with self._database.transaction() as transaction:
                await self._claim(transaction)
                yield (
                    transaction,
                    pb.CommandResult(
                        snapshot=StoredSnapshot(snapshot_id=sandbox.disk_snapshot or "")
                    ),
                )
        else:
            async with self._capturing(disk_only) as captured:
                yield captured

    @asynccontextmanager
    async def _stopping(self, disk_only: bool) -> AsyncIterator[Database]:
        """Captures a VM that is held. If that fails, one that was running goes on."""
        try:
            async with self._capturing(disk_only) as (transaction, _):
                yield transaction
        except errors.SkerryError as error:
            if not is_passing(error) and self._sandbox.state == State.RUNNING:
                await self._send(pb.Command(unpause=pb.UnpauseSandbox(sandbox_id=self._sandbox.id)))
            raise

    @asynccontextmanager
    async def _capturing(self, disk_only: bool) -> AsyncIterator[tuple[Database, pb.CommandResult]]:
        """Yields the transaction that records the snapshot. Each run takes one with a new id."""
        sandbox, id, session = self._sandbox, ids.new(SNAPSHOT_PREFIX), await self._session()
        parents = [*dict.fromkeys(filter(None, (sandbox.disk_snapshot, sandbox.memory_snapshot)))]
        stems = await snapshots.stems_of(self._database, parents)
        async with self._objects.ticket(sandbox.organisation_id, id, stems) as ticket:
            capture = pb.CaptureSandbox(
                sandbox_id=sandbox.id,
                snapshot_id=id,
                disk_only=disk_only,
                ticket=ticket,
                parents=parents,
            )
            result, spec = await session.send(pb.Command(capture=capture)), sandbox.spec
            snapshot = Snapshot(
                id=id,
                organisation_id=sandbox.organisation_id,
                node=session.node.name,
                fingerprint=None if disk_only else session.fingerprint,
                vcpus=spec.vcpus,
                memory_mib=spec.memory_mib,
                disk_mib=spec.disk_mib,
                sha256=result.snapshot.sha256,
                stems=self._objects.stems_of(ticket, result.snapshot),
            )
            async with self._database.transaction() as transaction:
                await snapshots.insert(transaction, snapshot)
                await sandboxes.mark_captured(transaction, sandbox.id, id, disk_only)
                yield transaction, result

    async def _send(self, command: pb.Command) -> pb.CommandResult:
        return await (await self._session()).send(command)

    async def _session(self) -> Session:
        session = await self._fleet.session(self._sandbox.node or "")
        if not self._has_begun:
            await self._claim(self._database)
        return session

    async def _claim(self, database: Database, was_suspended: bool = False) -> None:
        if not await operations.mark_begun(database, self._operation.id, was_suspended):
            raise errors.AbortedError("the operation was withdrawn")
        self._has_begun = True

    @asynccontextmanager
    async def _finishing(self) -> AsyncIterator[Database]:
        async with self._database.transaction() as transaction:
            yield transaction
            await self._mark_done(transaction)

    async def _mark_done(self, transaction: Database, made: list[str] | None = None) -> None:
        if not (self._asked.idle_seconds or self._asked.scheduled):
            await alarms.mark_active(transaction, self._sandbox.id, datetime.now(UTC))
        await operations.mark_done(transaction, self._operation.id, made or [])
