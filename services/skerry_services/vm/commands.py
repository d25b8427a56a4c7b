"""Carries out the controller's commands. What to do next, or undo, is for that to say."""

from skerry.errors import FailedPreconditionError
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1 import dataplane_pb2, gateway_pb2, volume_pb2
from skerry.internal.v1.common_pb2 import StoredSnapshot
from skerry_common import telemetry
from skerry_common.workers import Workers, call_dataplane, call_gateway, call_volume
from skerry_services.vm import launcher
from skerry_services.vm.sandboxes import Sandboxes
from skerry_services.vm.slots import Slots


class Commands:
    def __init__(self, sandboxes: Sandboxes, slots: Slots, workers: Workers) -> None:
        self._slots = slots
        self._sandboxes = sandboxes
        self._workers = workers
        self._dataplane, self._volume = workers.dataplane, workers.volume

    async def carry_out(self, command: pb.Command) -> pb.CommandResult:
        match command.WhichOneof("command"):
            case "start":
                await self._sandboxes.start(command.start)
            case "update":
                await self._sandboxes.update(command.update)
            case "remove":
                await self._sandboxes.remove(command.remove.sandbox_id, command.remove.cause)
            case "pause":
                return await self._pause(command.pause)
            case "unpause":
                await self._unpause(command.unpause.sandbox_id)
            case "flush":
                return await self._flush(command.flush.sandbox_id)
            case "capture":
                return await self._capture(command.capture)
            case "detach":
                return await self._detach(command.detach)
            case "fetch":
                await launcher.fetch(self._workers, command.fetch)
            case "prune":
                await self._prune(command.prune)
            case "discard":
                self._slots.discard(command.discard.slot_id)
            case "renew":
                await launcher.fetch(self._workers, command.renew.content)
                self._slots.renew(command.renew.change)
            case _:
                raise FailedPreconditionError("the node is older than the controller; upgrade it")
        return pb.CommandResult()

    async def extend_lease(self, lease: pb.NodeLease) -> None:
        request = gateway_pb2.ExtendNodeLeaseRequest(end_time=lease.end_time)
        await call_gateway(self._workers.gateway.ExtendNodeLease, request, timeout_seconds=10)

    async def _pause(self, command: pb.PauseSandbox) -> pb.CommandResult:
        only_if = command.only_if if command.HasField("only_if") else None
        request = dataplane_pb2.PauseMachineRequest(machine_id=command.sandbox_id, only_if=only_if)
        async with self._sandboxes.turn(command.sandbox_id):
            activity = await call_dataplane(self._dataplane.PauseMachine, request)
        return pb.CommandResult(activity=activity)

    async def _unpause(self, id: str) -> None:
        request = dataplane_pb2.UnpauseMachineRequest(machine_id=id)
        async with self._sandboxes.turn(id):
            await call_dataplane(self._dataplane.UnpauseMachine, request)

    async def _flush(self, id: str) -> pb.CommandResult:
        request = dataplane_pb2.FlushMachineRequest(machine_id=id)
        async with self._sandboxes.turn(id):
            marks = await call_dataplane(self._dataplane.FlushMachine, request)
        return pb.CommandResult(marks=marks)

    async def _capture(self, command: pb.CaptureSandbox) -> pb.CommandResult:
        id, snapshot_id, result = command.sandbox_id, command.snapshot_id, pb.CommandResult()
        async with self._sandboxes.turn(id):
            with telemetry.span("snapshot"):
                if not command.disk_only:
                    save = dataplane_pb2.SaveMachineRequest(machine_id=id)
                    saved = await call_dataplane(
                        self._dataplane.SaveMachine, save, timeout_seconds=None
                    )
                    result.freeze_seconds = saved.freeze_seconds
                commit = volume_pb2.CommitSnapshotRequest(
                    machine_id=id, snapshot_id=snapshot_id, disk_only=command.disk_only
                )
                await call_volume(self._volume.CommitSnapshot, commit, timeout_seconds=None)
        result.snapshot.CopyFrom(await self._store(command))
        return result

    async def _detach(self, command: pb.DetachVolume) -> pb.CommandResult:
        async def commit(**source: str) -> bool:
            request = volume_pb2.CommitVolumeRequest(
                slot=command.slot, snapshot_id=command.snapshot_id, **source
            )
            done = await call_volume(self._volume.CommitVolume, request, timeout_seconds=None)
            return done.was_found

        async with self._sandboxes.turn(command.sandbox_id):
            was_found = await commit(machine_id=command.sandbox_id)
        if not was_found and command.HasField("fallback"):
            await launcher.fetch(self._workers, command.fallback)
            was_found = await commit(from_snapshot_id=command.fallback.snapshot.snapshot_id)
        return pb.CommandResult(snapshot=await self._store(command) if was_found else None)

    async def _store(self, command: pb.CaptureSandbox | pb.DetachVolume) -> StoredSnapshot:
        request = volume_pb2.StoreSnapshotRequest(
            snapshot_id=command.snapshot_id, ticket=command.ticket, parents=command.parents
        )
        with telemetry.span("store"):
            return await call_volume(self._volume.StoreSnapshot, request, timeout_seconds=None)

    async def _prune(self, command: pb.PruneSnapshots) -> None:
        self._slots.close_pools(command.snapshot_ids)
        for id in command.snapshot_ids:
            request = volume_pb2.DeleteSnapshotRequest(snapshot_id=id)
            await call_volume(self._volume.DeleteSnapshot, request)
