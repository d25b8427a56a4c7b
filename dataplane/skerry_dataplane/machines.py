"""The node's machines: boot, restore, save, delete, and adoption after a restart."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from skerry.errors import AbortedError, FailedPreconditionError, NotFoundError
from skerry.internal.v1.common_pb2 import Mount
from skerry_common import files, formats, ids, telemetry
from skerry_common.calling import NOT_AWAKE
from skerry_common.installation import FIRST_MACHINE_UID, UID_BLOCK
from skerry_common.layout import DISK, MEMORY, SNAPSHOT_PREFIX, Layout, file_in
from skerry_common.tasks import KeyedLock
from skerry_dataplane import agent, cgroup, freezing, volumes, warming
from skerry_dataplane import jail as jails
from skerry_dataplane.cgroup import Cgroup
from skerry_dataplane.jail import Jail
from skerry_dataplane.machine import Machine
from skerry_dataplane.vmm.driver import Driver, GuestPanicError, Shape

# Written once a machine is ready. A jail without it is a start that was cut short.
_RECORD = "machine.json"

_log = logging.getLogger(__name__)


class Machines:
    def __init__(self, layout: Layout, driver: Driver, uid_base: int) -> None:
        self.driver = driver
        # Called with the id and the cause when a ready machine ends unasked.
        self.end_listeners: set[Callable[[str, str], object]] = set()
        self._layout = layout
        self._uids = range(uid_base + FIRST_MACHINE_UID, uid_base + UID_BLOCK)
        self._machines: dict[str, Machine] = {}
        self._ready: set[str] = set()
        # The snapshot that each of these VMMs is waiting to load.
        self._prepared: dict[str, Path] = {}
        self._turn = KeyedLock()

    async def adopt(self) -> None:
        """Takes over the VMs that an earlier data plane left running, and clears away the rest."""
        cgroup.prepare(self._layout.stack_name)
        for record in self._layout.jails.glob(f"{self.driver.name}/*/{_RECORD}"):
            group = self._cgroup(record.parent.name)
            # A newer Skerry's VM is refused here, before anything is cleared away.
            pids = group.pids()
            saved = formats.MACHINE_RECORD.loads(record.read_bytes(), record) if pids else {}
            if len(pids) == 1:
                jail = self._jail(record.parent.name, saved["uid"])
                machine = Machine(self.driver, jail, group, Shape(**saved["shape"]))
                machine.watch(pids[0])
                self._machines[machine.id] = machine
                self._mark_ready(machine)
        await asyncio.gather(*map(freezing.recover, self._machines.values()))
        jailed = {folder.name for folder in self._layout.jails.glob("*/*")}
        for id in (jailed | cgroup.machine_ids(self._layout.stack_name)) - self._ready:
            await self.delete(id)

    def running(self) -> list[str]:
        return [id for id in self._ready if not self._machines[id].ended.done()]

    def get(self, id: str) -> Machine:
        if id not in self._ready:
            raise FailedPreconditionError(
                f"sandbox {id} is no longer running; `skerry get {id}` says why",
                NOT_AWAKE,
            )
        return self._machines[id]

    # Under emulation a sound guest panics now and then. To its disk that is only a power cut.
    @retry(retry=retry_if_exception_type(GuestPanicError), stop=stop_after_attempt(2), reraise=True)
    async def boot(
        self,
        id: str,
        guest: str,
        shape: Shape,
        authority: str = "",
        env: Mapping[str, str] | None = None,
        mounts: Sequence[Mount] = (),
    ) -> None:
        async with self._launch(id, self._layout.image(guest), shape, None) as machine:
            with telemetry.span("boot"):
                async with machine.operation("boot", seconds=300):
                    await self.driver.boot(machine.jail, shape)
                    size_bytes = self._layout.disk(id).stat().st_size
                    await agent.wake(machine, env or {}, grow_to_bytes=size_bytes)
                    if authority:
                        await agent.trust(machine, authority)
                    await volumes.mount(machine, self._layout.live(id), mounts)
                    await agent.settle(machine)

    async def prepare(self, id: str, snapshot_id: str) -> None:
        """Starts its VMM, which then waits for `restore`."""
        snapshot = self._layout.snapshot(snapshot_id)
        shape = self._read_shape(snapshot)
        async with self._turn(id):
            await self._start(id, snapshot, shape, snapshot)
            self._prepared[id] = snapshot

    async def restore(
        self, id: str, snapshot_id: str, env: Mapping[str, str], mounts: Sequence[Mount] = ()
    ) -> None:
        async with self.restoring(id, snapshot_id) as machine:
            await self._wake(machine, snapshot_id, env, mounts)

    async def warm(self, id: str, snapshot_id: str) -> None:
        await self.prepare(id, snapshot_id)
        with self._cgroup(id).yielding():
            async with self.restoring(id, snapshot_id) as machine:
                await self._wake(machine, snapshot_id, {}, ())
                await warming.warm_and_pause(machine)

    @asynccontextmanager
    async def restoring(self, id: str, snapshot_id: str) -> AsyncIterator[Machine]:
        """The guest runs in the block, but is still a plain copy of the snapshot."""
        snapshot = self._layout.snapshot(snapshot_id)
        async with self._launch(id, snapshot, self._read_shape(snapshot), snapshot) as machine:
            with telemetry.span("restore"):
                async with machine.operation("restore"):
                    await self.driver.restore(machine.jail)
            yield machine

    @asynccontextmanager
    async def alone_with(self, id: str) -> AsyncIterator[Machine]:
        async with self._turn(id):
            machine = self.get(id)
            machine.check_alive()
            yield machine

    async def save(self, id: str) -> float:
        """Returns the seconds for which the guest was frozen."""
        async with self.alone_with(id) as machine:
            return await freezing.save(machine, self._layout.live(id), self._layout.saved(id))

    async def delete(self, id: str, cause: str = "") -> None:
        # Ending it first cuts short any step that it is in the middle of.
        self._ready.discard(id)
        if machine := self._machines.get(id):
            machine.end(cause)
        async with self._turn(id):
            await self._remove(id, cause)

    async def _wake(
        self, machine: Machine, snapshot_id: str, env: Mapping[str, str], mounts: Sequence[Mount]
    ) -> None:
        live, source = self._layout.live(machine.id), self._layout.snapshot(snapshot_id)
        with telemetry.span("wake"):
            async with machine.operation("wake"):
                size_bytes = (live / DISK).stat().st_size
                grew = size_bytes > file_in(source, DISK).stat().st_size
                if grew:
                    await self.driver.announce_size(machine.jail, jails.DISK, size_bytes)
                has_moved = ids.has_form(SNAPSHOT_PREFIX, snapshot_id)
                await agent.wake(machine, env, size_bytes if grew else 0, has_moved=has_moved)
                await volumes.mount(machine, live, [mount for mount in mounts if mount.is_new])

    @asynccontextmanager
    async def _launch(
        self, id: str, guest: Path, shape: Shape, snapshot: Path | None
    ) -> AsyncIterator[Machine]:
        async with self._turn(id):
            if not (snapshot and self._prepared.pop(id, None) == snapshot):
                await self._start(id, guest, shape, snapshot)
            machine = self._machines[id]
            async with self._removed_on_failure(id):
                yield machine
                record = formats.MACHINE_RECORD.dumps(
                    {"uid": machine.jail.uid, "shape": asdict(shape)}
                )
                files.write_atomically(machine.jail.folder / _RECORD, record)
                self._mark_ready(machine)

    async def _start(self, id: str, guest: Path, shape: Shape, snapshot: Path | None) -> None:
        jail, disk = self._jail(id, self._free_uid()), self._layout.disk(id)
        # A disk is root's until a VM has had it. After that it no longer matches any snapshot.
        if id in self._machines or (snapshot and disk.stat().st_uid != 0):
            raise AbortedError(
                "the node's data plane restarted during the create; try again", "INTERRUPTED"
            )
        async with self._removed_on_failure(id):
            with telemetry.span("vmm_start"):
                if snapshot is None:
                    _blank_memory(self._layout.live(id), shape)
                jail.furnish(guest, self._layout.live(id))
                self._machines[id] = Machine(self.driver, jail, self._cgroup(id), shape)
                await self._machines[id].start(snapshot)

    @asynccontextmanager
    async def _removed_on_failure(self, id: str) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            if failed := self._machines.get(id):
                _log.warning("machine %s failed; its console: %r", id, failed.console.text())
            await self._remove(id)
            raise

    def _mark_ready(self, machine: Machine) -> None:
        def announce(ended: asyncio.Future[str]) -> None:
            if machine.id in self._ready:
                _log.warning("machine %s ended: %s", machine.id, ended.result())
                for listener in self.end_listeners:
                    listener(machine.id, ended.result())

        self._ready.add(machine.id)
        machine.ended.add_done_callback(announce)

    async def _remove(self, id: str, cause: str = "") -> None:
        self._ready.discard(id)
        self._prepared.pop(id, None)
        if machine := self._machines.get(id):
            await machine.kill(cause)
            del self._machines[id]
        await asyncio.to_thread(self._cgroup(id).destroy)
        for folder in list(self._layout.jails.glob(f"*/{ids.checked(id)}")):
            await asyncio.to_thread(jails.remove, folder)

    def _read_shape(self, snapshot: Path) -> Shape:
        path = snapshot / freezing.MANIFEST
        try:
            manifest = formats.SNAPSHOT_MANIFEST.loads(path.read_bytes(), path)
        except FileNotFoundError:
            raise NotFoundError(f"snapshot {snapshot.name} is not in the node's pool") from None
        if manifest["vmm"] != self.driver.fingerprint:
            raise FailedPreconditionError(
                f"snapshot {snapshot.name} was made by {manifest['vmm']}, "
                f"and cannot load on {self.driver.fingerprint}",
                "INCOMPATIBLE_SNAPSHOT",
            )
        return Shape(**manifest["shape"])

    def _free_uid(self) -> int:
        used = {machine.jail.uid for machine in self._machines.values()}
        return next(uid for uid in self._uids if uid not in used)

    def _jail(self, id: str, uid: int) -> Jail:
        folder = self._layout.jails / self.driver.name / ids.checked(id)
        return Jail(folder, uid, self._layout.namespace(id))

    def _cgroup(self, id: str) -> Cgroup:
        return Cgroup(self._layout.stack_name, id)


def _blank_memory(live: Path, shape: Shape) -> None:
    (live / MEMORY).unlink(missing_ok=True)
    with (live / MEMORY).open("xb") as memory:
        memory.truncate(shape.memory_mib << 20)


def remove_all(layout: Layout) -> None:
    """Ends every VM of a stack whose data plane is not running."""
    cgroup.remove_all(layout.stack_name)
    for folder in list(layout.jails.glob("*/*")):
        jails.remove(folder)
    files.remove_tree(layout.jails)
