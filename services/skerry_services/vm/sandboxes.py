"""Starts and removes sandboxes, and notices when their VMs end.

A manifest says what is about to be done before it is done. Whatever a failure or a crash leaves
half-way is then finished by `repair`.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tenacity import retry, retry_if_exception_type, wait_fixed

from skerry.errors import SkerryError, UnavailableError
from skerry.internal.v1 import dataplane_pb2, gateway_pb2, template_pb2, volume_pb2
from skerry.internal.v1.controller_pb2 import SandboxReport, StartSandbox, UpdateSandbox
from skerry_common import telemetry
from skerry_common.calling import call, naming_failures
from skerry_common.tasks import KeyedLock, all_settled, in_background
from skerry_common.workers import Workers, call_dataplane, call_gateway
from skerry_services.vm.manifests import Manifest, Manifests, Phase

if TYPE_CHECKING:
    from skerry.internal.v1.template_pb2_grpc import TemplateServiceAsyncStub

_REPAIR_INTERVAL_SECONDS = 2
_ENV_SECONDS = 10
_VANISHED = "its VM was ended by `skerry down` or a reboot, or while the data plane was not running"

_log = logging.getLogger(__name__)


class Sandboxes:
    def __init__(
        self, manifests: Manifests, workers: Workers, templates: "TemplateServiceAsyncStub"
    ) -> None:
        self.on_report: Callable[[SandboxReport], object] = lambda report: None
        # Set once the manifests have been compared with the VMs that really run.
        self.synchronised = asyncio.Event()
        self._manifests = manifests
        self._workers = workers
        self._templates = templates
        self._turn = KeyedLock()

    def reports(self) -> list[SandboxReport]:
        present = self._manifests.in_phase(*(set(Phase) - {Phase.REMOVING}))
        return [_report(manifest) for manifest in present]

    async def start(self, command: StartSandbox) -> None:
        id = command.sandbox_id
        async with self._turn(id):
            if known := self._manifests.get(id):
                if (known.generation, known.phase) == (command.generation, Phase.RUNNING):
                    return await self._set_egress(id, command.egress)
                await self._remove(id)
            manifest = Manifest(id, command.generation, command.shape.memory_mib, Phase.STARTING)
            try:
                self._manifests.put(manifest)
                await self._restore(command)
                self._manifests.put(replace(manifest, phase=Phase.RUNNING))
            except Exception:
                with suppress(SkerryError):
                    await self._remove(id)
                raise

    async def update(self, command: UpdateSandbox) -> None:
        id = command.sandbox_id
        async with self._turn(id):
            manifest = self._manifests.get(id)
            if not (manifest and manifest.phase == Phase.RUNNING):
                return
            await self._set_egress(id, command.egress)
            if command.egress.secrets:
                # A guest that does not answer must not be able to hold up a change of its policy.
                with suppress(SkerryError):
                    await call_dataplane(
                        self._workers.dataplane.SetMachineEnv,
                        dataplane_pb2.SetMachineEnvRequest(machine_id=id, env=command.env),
                        timeout_seconds=_ENV_SECONDS,
                    )

    async def remove(self, id: str) -> None:
        async with self._turn(id):
            await self._remove(id)

    @retry(retry=retry_if_exception_type(UnavailableError), wait=wait_fixed(0.1))
    async def watch(self) -> None:
        # Taken first: a sandbox that starts after this may be missing from the list that follows.
        believed = {manifest.id for manifest in self._manifests.in_phase(Phase.RUNNING)}
        with naming_failures("the data plane"):
            request = dataplane_pb2.WatchMachinesRequest()
            async for update in self._workers.dataplane.WatchMachines(request):
                if update.HasField("ended"):
                    in_background(self._fail(update.ended.machine_id, update.ended.reason))
                else:
                    for id in believed - set(update.running.machine_ids):
                        await self._fail(id, _VANISHED)
                    self.synchronised.set()

    async def repair(self) -> None:
        while True:
            for stale in self._manifests.in_phase(Phase.STARTING, Phase.FAILING, Phase.REMOVING):
                if not self._turn.is_held(stale.id):
                    try:
                        await self._finish(stale.id)
                    except (SkerryError, OSError) as error:
                        _log.warning("sandbox %s is not cleaned up yet: %s", stale.id, error)
            await asyncio.sleep(_REPAIR_INTERVAL_SECONDS)

    async def _restore(self, command: StartSandbox) -> None:
        with telemetry.span("template"):
            base = await call(
                self._templates.GetBaseSnapshot,
                template_pb2.GetBaseSnapshotRequest(
                    template=command.template, shape=command.shape, disk_mib=command.disk_mib
                ),
                peer="the node's template service",
                timeout_seconds=900,
            )
        id, snapshot_id = command.sandbox_id, base.snapshot_id
        await self._workers.provision(
            volume_pb2.CloneDiskRequest(
                machine_id=id, snapshot_id=snapshot_id, disk_mib=command.disk_mib
            )
        )
        restore = call_dataplane(
            self._workers.dataplane.RestoreMachine,
            dataplane_pb2.RestoreMachineRequest(
                machine_id=id, snapshot_id=snapshot_id, env=command.env
            ),
            timeout_seconds=360,
        )
        await all_settled(restore, self._set_egress(id, command.egress))

    async def _set_egress(self, id: str, egress: gateway_pb2.Egress) -> None:
        with telemetry.span("policy"):
            request = gateway_pb2.SetEgressRequest(sandbox_id=id, egress=egress)
            await call_gateway(self._workers.gateway.SetEgress, request)

    async def _release(self, id: str, *, keep_disk: bool = False) -> None:
        request = gateway_pb2.DeleteEgressRequest(sandbox_id=id)
        await all_settled(
            call_gateway(self._workers.gateway.DeleteEgress, request),
            self._workers.release(id, keep_disk=keep_disk),
        )

    async def _fail(self, id: str, failure: str) -> None:
        async with self._turn(id):
            manifest = self._manifests.get(id)
            if manifest and manifest.phase == Phase.RUNNING:
                manifest = replace(manifest, phase=Phase.FAILING, failure=failure)
                self.on_report(_report(manifest))
                self._manifests.put(manifest)

    async def _finish(self, id: str) -> None:
        async with self._turn(id):
            manifest = self._manifests.get(id)
            if manifest and manifest.phase == Phase.FAILING:
                await self._release(id, keep_disk=True)
                self._manifests.put(replace(manifest, phase=Phase.FAILED))
            elif manifest and manifest.phase in (Phase.STARTING, Phase.REMOVING):
                await self._remove(id)

    async def _remove(self, id: str) -> None:
        # Deleting is how a full disk is cured, so it must not need room for a manifest.
        with suppress(OSError):
            self._manifests.put(Manifest(id, 0, 0, Phase.REMOVING))
        await self._release(id)
        self._manifests.remove(id)


def _report(manifest: Manifest) -> SandboxReport:
    return SandboxReport(
        sandbox_id=manifest.id,
        generation=manifest.generation,
        memory_mib=manifest.memory_mib,
        failure=manifest.failure,
    )
