"""Base snapshots: a template is booted once for each shape, and restored from then on."""

import logging
from collections import OrderedDict
from pathlib import Path

from skerry import limits
from skerry.internal.v1 import dataplane_pb2, volume_pb2
from skerry.internal.v1.common_pb2 import Shape, Template
from skerry_common import ids, telemetry
from skerry_common.tasks import KeyedLock
from skerry_common.workers import Workers, call_dataplane, call_volume

_PREFIX = "base"
_MAX_KEPT = 32
_BUILD_SECONDS = 600

_log = logging.getLogger(__name__)


def snapshot_disk_mib(template: Template, wanted_mib: int) -> int:
    """Growing a disk costs a create time, so the default size has a snapshot of its own.

    Any smaller disk is grown from a snapshot at the template's own size.
    """
    is_small = wanted_mib < limits.DEFAULT_DISK_MIB
    return max(template.disk_mib, 0 if is_small else limits.DEFAULT_DISK_MIB)


class BaseSnapshots:
    def __init__(
        self, workers: Workers, guest: str, vmm_fingerprint: str, authority: str, builds: Path
    ) -> None:
        self._workers = workers
        self._guest = guest
        self._vmm_fingerprint = vmm_fingerprint
        self._authority = authority
        # One empty file per machine that may exist, so that a crash in a build leaks nothing.
        self._builds = builds
        # Least recently used first.
        self._kept: OrderedDict[str, None] = OrderedDict()
        self._turn = KeyedLock()

    async def recover(self) -> None:
        self._builds.mkdir(exist_ok=True)
        for marker in list(self._builds.iterdir()):
            await self._release(marker.name)
        listing = await call_volume(
            self._workers.volume.ListSnapshots, volume_pb2.ListSnapshotsRequest()
        )
        self._kept.update((id, None) for id in listing.snapshot_ids if ids.has_form(_PREFIX, id))

    async def ensure(self, template: Template, shape: Shape, wanted_disk_mib: int) -> str:
        disk_mib = snapshot_disk_mib(template, wanted_disk_mib)
        inputs = (template.image, self._guest, self._vmm_fingerprint, self._authority)
        id = ids.derived(_PREFIX, *inputs, shape.vcpus, shape.memory_mib, disk_mib)
        async with self._turn(id):
            if id not in self._kept:
                with telemetry.span("base_snapshot"):
                    await self._build(id, template, shape, disk_mib)
                _log.info("built %s, a base snapshot of %s", id, template.name)
            self._kept[id] = None
            self._kept.move_to_end(id)
        while len(self._kept) > _MAX_KEPT:
            request = volume_pb2.DeleteSnapshotRequest(snapshot_id=self._kept.popitem(False)[0])
            await call_volume(self._workers.volume.DeleteSnapshot, request)
        return id

    async def _build(self, id: str, template: Template, shape: Shape, disk_mib: int) -> None:
        dataplane, volume = self._workers.dataplane, self._workers.volume
        machine_id = ids.new("bld")
        (self._builds / machine_id).touch()
        try:
            await self._workers.provision(
                volume_pb2.CloneDiskRequest(
                    machine_id=machine_id, image=template.image, disk_mib=disk_mib
                )
            )
            await call_dataplane(
                dataplane.BootMachine,
                dataplane_pb2.BootMachineRequest(
                    machine_id=machine_id, guest=self._guest, shape=shape, authority=self._authority
                ),
                timeout_seconds=_BUILD_SECONDS,
            )
            # It is deleted next, so it need not run on after the snapshot.
            pause = dataplane_pb2.PauseMachineRequest(machine_id=machine_id)
            await call_dataplane(dataplane.PauseMachine, pause)
            await call_dataplane(
                dataplane.SaveMachine,
                dataplane_pb2.SaveMachineRequest(machine_id=machine_id),
                timeout_seconds=_BUILD_SECONDS,
            )
            await call_volume(
                volume.CommitSnapshot,
                volume_pb2.CommitSnapshotRequest(machine_id=machine_id, snapshot_id=id),
            )
        finally:
            await self._release(machine_id)

    async def _release(self, machine_id: str) -> None:
        await self._workers.release(machine_id)
        (self._builds / machine_id).unlink()
