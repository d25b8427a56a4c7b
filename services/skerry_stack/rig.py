"""A node's parts in one process, with no services between the caller and the VMM.

`skerry doctor` proves a VMM on it, the conformance suite tests both drivers on it, and
`skerry bench` measures its baseline on it. It has a pool of its own, so it can run beside a stack.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from skerry.v1 import process_pb2
from skerry_common import files, ids
from skerry_common.installation import Installation
from skerry_common.layout import DISK, SNAPSHOT_PREFIX, Layout, file_in
from skerry_common.settings import Settings
from skerry_dataplane import processes
from skerry_dataplane.machines import Machines
from skerry_dataplane.vmm import create_driver
from skerry_dataplane.vmm.driver import Shape
from skerry_services.network import namespaces
from skerry_services.volume import mounting
from skerry_services.volume.pool import Pool
from skerry_stack import identities
from skerry_stack.sweep import sweep


@dataclass(frozen=True)
class Rig:
    layout: Layout
    installation: Installation
    pool: Pool
    machines: Machines

    async def provision(self, source: Path, disk_mib: int | None = None) -> str:
        """Makes a namespace and a disk, and returns the id of the machine that they are for."""
        id = ids.new("rig")
        links = namespaces.links_for(self.installation.vmm)
        namespaces.assign(self.layout, id, await asyncio.to_thread(namespaces.build, links))
        self.pool.clone_disk(id, source, disk_mib or file_in(source, DISK).stat().st_size >> 20)
        return id

    async def boot(self, shape: Shape, disk_mib: int | None = None) -> str:
        id = await self.provision(self.layout.image(self.installation.base_image), disk_mib)
        await self.machines.boot(id, self.installation.guest_image, shape)
        return id

    async def snapshot(self, id: str) -> str:
        snapshot_id = ids.new(SNAPSHOT_PREFIX)
        await self.machines.save(id)
        self.pool.commit_snapshot(id, snapshot_id)
        return snapshot_id

    async def restore(self, snapshot_id: str, disk_mib: int | None = None) -> str:
        id = await self.provision(self.layout.snapshot(snapshot_id), disk_mib)
        await self.machines.restore(id, snapshot_id, {})
        return id

    async def run(self, id: str, shell: str) -> tuple[bytes, process_pb2.ProcessEvent.Exit]:
        """Returns both streams of output together, and the exit."""
        run = processes.run(self.machines.get(id), ids.new("prc"), {"shell": shell})
        events = [event async for event in run]
        return b"".join(event.stdout + event.stderr for event in events), events[-1].exit

    async def delete(self, id: str) -> None:
        await self.machines.delete(id)
        namespaces.remove(self.layout, id)
        self.pool.delete_disk(id)


@asynccontextmanager
async def open_rig(
    folder: Path, settings: Settings, installation: Installation
) -> AsyncIterator[Rig]:
    """`folder` is the rig's alone. Whatever an interrupted run left there is cleared first."""
    layout = Layout(folder)

    def clear() -> None:
        sweep(layout)
        files.remove_tree(folder)

    clear()
    try:
        mounting.mount(layout)
        pool = Pool(layout, settings.cache)
        for image in (installation.guest_image, installation.base_image):
            pool.import_image(image)
        driver = create_driver(installation, settings)
        machines = Machines(layout, driver, identities.uid_base(layout))
        await machines.adopt()
        try:
            yield Rig(layout, installation, pool, machines)
        finally:
            for id in machines.running():
                await machines.delete(id)
    finally:
        clear()
