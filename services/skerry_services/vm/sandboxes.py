"""Starts and removes sandboxes, and notices when their VMs end.

A manifest says what is about to be done before it is done. Whatever a failure or a crash leaves
half-way is then finished by `repair`.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tenacity import retry, retry_if_exception_type, wait_fixed

from skerry.errors import SkerryError, UnavailableError
from skerry.internal.v1 import dataplane_pb2, gateway_pb2
from skerry.internal.v1.controller_pb2 import SandboxReport, StartSandbox, UpdateSandbox
from skerry_common.calling import naming_failures
from skerry_common.tasks import KeyedLock, all_settled, in_background, wait_for_event
from skerry_common.workers import Workers, call_dataplane, call_gateway
from skerry_services.vm.launcher import Launcher
from skerry_services.vm.manifests import Manifest, Manifests, Phase
from skerry_services.vm.slots import Slots

_REPAIR_INTERVAL_SECONDS = 2
_ENV_SECONDS = 10
_VANISHED = (
    "its VM was ended by `skerry down --force` or a reboot, or while the data plane was down"
)

_log = logging.getLogger(__name__)


class Sandboxes:
    def __init__(
        self, manifests: Manifests, workers: Workers, launcher: Launcher, slots: Slots
    ) -> None:
        self.on_report: Callable[[SandboxReport], object] = lambda report: None
        # Set once the manifests have been compared with the VMs that really run.
        self.synchronised = asyncio.Event()
        self._manifests = manifests
        self._workers = workers
        self._launcher = launcher
        self._slots = slots
        self._needs_repair = asyncio.Event()
        slots.on_discard = self._needs_repair.set
        self.turn = KeyedLock()

    def reports(self) -> list[SandboxReport]:
        present = self._manifests.in_phase(*(set(Phase) - {Phase.SLOT, Phase.REMOVING}))
        return [_report(manifest) for manifest in present]

    async def start(self, command: StartSandbox) -> None:
        """It takes the place of any VM that the sandbox has."""
        id, keeps_disk = command.sandbox_id, command.HasField("reboot")
        phase = Phase.REBOOTING if keeps_disk else Phase.STARTING
        manifest = Manifest(id, command.generation, command.shape.memory_mib, phase)
        async with self.turn(id):
            known = self._manifests.get(id)
            if known and (known.generation, known.phase) == (command.generation, Phase.RUNNING):
                return await self._launcher.set_egress(id, command.egress)
            try:
                with self._slots.starting(command) as slot:
                    self._manifests.put(manifest)
                    if slot:
                        await self._launcher.launch_in(slot, command)
                    else:
                        if known:
                            cause = "it was rebooted" if keeps_disk else "it was rolled back"
                            await self._release(id, keep_disk=keeps_disk, cause=cause)
                        await self._launcher.launch(command)
                self._manifests.put(replace(manifest, phase=Phase.RUNNING))
            except Exception:
                with suppress(SkerryError, OSError):
                    await self._finish(id)
                raise

    async def update(self, command: UpdateSandbox) -> None:
        id = command.sandbox_id
        async with self.turn(id):
            manifest = self._manifests.get(id)
            if not (manifest and manifest.phase == Phase.RUNNING):
                return
            await self._launcher.set_egress(id, command.egress)
            if command.egress.secrets:
                # A guest that does not answer must not be able to hold up a change of its policy.
                with suppress(SkerryError):
                    await call_dataplane(
                        self._workers.dataplane.SetMachineEnv,
                        dataplane_pb2.SetMachineEnvRequest(machine_id=id, env=command.env),
                        timeout_seconds=_ENV_SECONDS,
                    )

    async def remove(self, id: str, cause: str) -> None:
        async with self.turn(id):
            self._slots.discard(id)
            await self._remove(id, cause)
        self._slots.note_free_memory()

    @retry(retry=retry_if_exception_type(UnavailableError), wait=wait_fixed(0.1))
    async def watch(self) -> None:
        # Taken first: a sandbox that starts after this may be missing from the list that follows.
        believed = {each.id: each.generation for each in self._manifests.in_phase(Phase.RUNNING)}
        # A data plane that restarts does not keep its spares.
        for slot in self._slots.reports():
            self._slots.discard(slot.id)
        with naming_failures("the data plane"):
            request = dataplane_pb2.WatchMachinesRequest()
            async for update in self._workers.dataplane.WatchMachines(request):
                if update.ended.was_slot:
                    self._slots.discard(update.ended.machine_id)
                elif update.HasField("ended"):
                    if ended := self._manifests.get(update.ended.machine_id):
                        in_background(self._fail(ended.id, ended.generation, update.ended.reason))
                else:
                    for id in believed.keys() - set(update.running.machine_ids):
                        await self._fail(id, believed[id], _VANISHED)
                    self.synchronised.set()

    async def repair(self) -> None:
        while True:
            self._needs_repair.clear()
            for stale in self._manifests.in_phase(*(set(Phase) - {Phase.RUNNING, Phase.FAILED})):
                if not (self.turn.is_held(stale.id) or stale.id in self._slots):
                    try:
                        async with self.turn(stale.id):
                            await self._finish(stale.id)
                    except (SkerryError, OSError) as error:
                        _log.warning("sandbox %s is not cleaned up yet: %s", stale.id, error)
            await wait_for_event(self._needs_repair, _REPAIR_INTERVAL_SECONDS)

    async def _release(self, id: str, *, keep_disk: bool = False, cause: str = "") -> None:
        request = gateway_pb2.DeleteEgressRequest(sandbox_id=id)
        await all_settled(
            call_gateway(self._workers.gateway.DeleteEgress, request),
            self._workers.release(id, keep_disk=keep_disk, cause=cause),
        )

    async def _fail(self, id: str, generation: int, failure: str) -> None:
        async with self.turn(id):
            manifest = self._manifests.get(id)
            if manifest and (manifest.generation, manifest.phase) == (generation, Phase.RUNNING):
                manifest = replace(manifest, phase=Phase.FAILING, failure=failure)
                self.on_report(_report(manifest))
                self._manifests.put(manifest)

    async def _finish(self, id: str) -> None:
        manifest = self._manifests.get(id)
        if manifest and manifest.phase in (Phase.FAILING, Phase.REBOOTING):
            await self._release(id, keep_disk=True)
            failure = manifest.failure or "its reboot did not finish"
            self._manifests.put(replace(manifest, phase=Phase.FAILED, failure=failure))
        elif manifest and manifest.phase in (Phase.SLOT, Phase.STARTING, Phase.REMOVING):
            await self._remove(id)

    async def _remove(self, id: str, cause: str = "") -> None:
        # Deleting is how a full disk is cured, so it must not need room for a manifest.
        with suppress(OSError):
            self._manifests.put(Manifest(id, 0, 0, Phase.REMOVING))
        await self._release(id, cause=cause)
        self._manifests.remove(id)


def _report(manifest: Manifest) -> SandboxReport:
    return SandboxReport(
        sandbox_id=manifest.id,
        generation=manifest.generation,
        memory_mib=manifest.memory_mib,
        failure=manifest.failure,
    )
