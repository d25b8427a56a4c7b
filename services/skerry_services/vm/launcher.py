"""Gives a sandbox a VM: from a slot, a template or a snapshot's memory, or by a cold boot."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from skerry.errors import SkerryError
from skerry.internal.v1 import controller_pb2, dataplane_pb2, gateway_pb2, template_pb2, volume_pb2
from skerry.internal.v1.controller_pb2 import AttachVolume, FetchSnapshot, SlotKind, StartSandbox
from skerry_common import telemetry
from skerry_common.calling import call
from skerry_common.tasks import all_settled
from skerry_common.workers import Workers, call_dataplane, call_gateway, call_volume
from skerry_services.vm.lanes import Lanes

if TYPE_CHECKING:
    from skerry.internal.v1.template_pb2_grpc import TemplateServiceAsyncStub

_COLD = ("boot", "reboot")
_RESTORE_SECONDS = 360

_call_template = partial(call, peer="the node's template service", timeout_seconds=900)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Slot:
    report: controller_pb2.Slot
    snapshot_id: str


class Launcher:
    def __init__(
        self, workers: Workers, templates: "TemplateServiceAsyncStub", lanes: Lanes
    ) -> None:
        self._lanes = lanes
        self._workers = workers
        self._templates = templates

    async def make_slot(self, report: controller_pb2.Slot) -> Slot:
        """It has no policy, so the gateway lets nothing of it out."""
        id, kind, dataplane = report.id, report.kind, self._workers.dataplane
        snapshot_id = kind.snapshot_id or await self._base_snapshot(kind)
        await self._provision(id, snapshot_id, kind.disk_mib)
        if report.is_warm:
            warm = dataplane_pb2.WarmMachineRequest(machine_id=id, snapshot_id=snapshot_id)
            await call_dataplane(dataplane.WarmMachine, warm, timeout_seconds=_RESTORE_SECONDS)
        else:
            spare = dataplane_pb2.PrepareMachineRequest(machine_id=id, snapshot_id=snapshot_id)
            await call_dataplane(dataplane.PrepareMachine, spare)
        return Slot(report, snapshot_id)

    async def launch_in(self, slot: Slot, command: StartSandbox) -> None:
        """A slot that has gone bad costs the create only time."""
        id = command.sandbox_id
        try:
            start = (
                self._claim(command)
                if slot.report.is_warm
                else self._restore(command, slot.snapshot_id)
            )
            await all_settled(start, self.set_egress(id, command.egress))
        except SkerryError as error:
            _log.warning("slot %s is of no use: %s", id, error)
            await self._workers.release(id)
            await self.launch(command)

    async def launch(self, command: StartSandbox) -> None:
        """A VM that dies as it is restored has lost nothing, so it gets a second try.

        On a busy host an emulated guest can panic as it wakes, for a cause that is not known. The
        data plane logs its console.
        """
        try:
            await self._launch(command)
        except SkerryError as error:
            if error.reason != "VMM_FAILED" or command.WhichOneof("source") in _COLD:
                raise
            await self._workers.release(command.sandbox_id)
            await self._launch(command)

    async def _launch(self, command: StartSandbox) -> None:
        id, source = command.sandbox_id, command.WhichOneof("source")
        snapshot_id = ""
        if source is None:
            snapshot_id = await self._base_snapshot(command)
        elif source != "reboot":
            wanted = command.restore if source == "restore" else command.boot
            await fetch(self._workers, wanted)
            snapshot_id = wanted.snapshot.snapshot_id
        await self._provision(id, snapshot_id, command.disk_mib)
        await all_settled(
            *(self._attach(id, each) for each in command.volumes if each.mount.is_new)
        )
        start = self._boot(command) if source in _COLD else self._restore(command, snapshot_id)
        await all_settled(start, self.set_egress(id, command.egress))

    async def set_egress(self, id: str, egress: gateway_pb2.Egress) -> None:
        with telemetry.span("policy"):
            request = gateway_pb2.SetEgressRequest(sandbox_id=id, egress=egress)
            await call_gateway(self._workers.gateway.SetEgress, request)

    async def _provision(self, id: str, snapshot_id: str, disk_mib: int) -> None:
        disk = volume_pb2.CloneDiskRequest(
            machine_id=id, snapshot_id=snapshot_id, disk_mib=disk_mib
        )
        await self._workers.provision(disk)

    async def _claim(self, command: StartSandbox) -> None:
        request = dataplane_pb2.ClaimMachineRequest(machine_id=command.sandbox_id, env=command.env)
        with telemetry.span("claim"):
            await call_dataplane(self._workers.dataplane.ClaimMachine, request)

    async def _attach(self, id: str, volume: AttachVolume) -> None:
        with telemetry.span("volume"):
            if volume.HasField("content"):
                await fetch(self._workers, volume.content)
            request = volume_pb2.CloneVolumeRequest(
                machine_id=id,
                slot=volume.mount.slot,
                snapshot_id=volume.content.snapshot.snapshot_id,
                size_mib=volume.size_mib,
            )
            await call_volume(self._workers.volume.CloneVolume, request)

    async def _base_snapshot(self, wanted: StartSandbox | SlotKind) -> str:
        request = template_pb2.GetBaseSnapshotRequest(
            template=wanted.template, shape=wanted.shape, disk_mib=wanted.disk_mib
        )
        with telemetry.span("template"):
            return (await _call_template(self._templates.GetBaseSnapshot, request)).snapshot_id

    async def _restore(self, command: StartSandbox, snapshot_id: str) -> None:
        request = dataplane_pb2.RestoreMachineRequest(
            machine_id=command.sandbox_id,
            snapshot_id=snapshot_id,
            env=command.env,
            mounts=[each.mount for each in command.volumes],
        )
        async with self._lanes.taken():
            await call_dataplane(
                self._workers.dataplane.RestoreMachine, request, timeout_seconds=_RESTORE_SECONDS
            )

    async def _boot(self, command: StartSandbox) -> None:
        guest = await _call_template(self._templates.GetGuest, template_pb2.GetGuestRequest())
        request = dataplane_pb2.BootMachineRequest(
            machine_id=command.sandbox_id,
            guest=guest.image,
            authority=guest.authority,
            shape=command.shape,
            env=command.env,
            mounts=[each.mount for each in command.volumes],
        )
        await call_dataplane(self._workers.dataplane.BootMachine, request, timeout_seconds=600)


async def fetch(workers: Workers, wanted: FetchSnapshot) -> None:
    with telemetry.span("fetch"):
        request = volume_pb2.FetchSnapshotRequest(snapshot=wanted.snapshot, ticket=wanted.ticket)
        await call_volume(workers.volume.FetchSnapshot, request, timeout_seconds=None)
