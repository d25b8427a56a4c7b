import asyncio
import os

from skerry import limits
from skerry.internal.v1 import dataplane_pb2, template_pb2, volume_pb2
from skerry.internal.v1.common_pb2 import Shape
from skerry.internal.v1.controller_pb2 import Hello, SlotKind
from skerry.internal.v1.template_pb2_grpc import TemplateServiceStub
from skerry.v1.node_pb2 import Node
from skerry_common import formats, renewal, serving
from skerry_common.calling import START_SECONDS, call, dial, dial_controller
from skerry_common.workers import Workers, call_dataplane, call_volume
from skerry_services.vm.commands import Commands
from skerry_services.vm.lanes import Lanes
from skerry_services.vm.launcher import Launcher
from skerry_services.vm.link import Link
from skerry_services.vm.load import Load
from skerry_services.vm.manifests import Manifests, folder_in
from skerry_services.vm.pools import Pools
from skerry_services.vm.sandboxes import Sandboxes
from skerry_services.vm.slots import Slots

# What is left for the services, PostgreSQL and the VMMs' own needs.
_RESERVED_FRACTION = 0.15
_DEFAULT_KIND = SlotKind(
    template=limits.DEFAULT_TEMPLATE,
    shape=Shape(vcpus=limits.DEFAULT_VCPUS, memory_mib=limits.DEFAULT_MEMORY_MIB),
    disk_mib=limits.DEFAULT_DISK_MIB,
)


def default_memory_mib() -> int:
    total_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    return int(total_mib * (1 - _RESERVED_FRACTION))


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    await service.listen_locally("vm")
    workers, templates = Workers(layout), TemplateServiceStub(dial(layout.address("template")))
    listing = await call(
        templates.ListTemplates,
        template_pb2.ListTemplatesRequest(),
        peer="the node's template service",
        patience_seconds=START_SECONDS,
    )
    vmm = await call_dataplane(workers.dataplane.GetVmm, dataplane_pb2.GetVmmRequest())
    pool = await call_volume(workers.volume.GetPool, volume_pb2.GetPoolRequest())
    own = await renewal.for_node(service)
    cpus = len(os.sched_getaffinity(0))
    description = Hello(
        node=Node(
            name=renewal.node_of(own),
            vmm=vmm.name,
            vcpus=settings.node_vcpus or cpus,
            memory_mib=settings.node_memory_mib or default_memory_mib(),
            # Disks are sparse, so even a small pool can start a sandbox of the default size.
            disk_mib=max(pool.size_mib, limits.DEFAULT_DISK_MIB),
            templates=[template.name for template in listing.templates],
        ),
        dataplane_address=settings.dataplane_advertise or settings.dataplane_listen,
        templates=listing.templates,
        fingerprint=vmm.fingerprint,
        protocol_version=formats.NODE_PROTOCOL.version,
    )
    channel = dial_controller(layout, own)
    manifests, launcher = Manifests(folder_in(layout)), Launcher(workers, templates, Lanes(cpus))
    slots = Slots(
        manifests,
        launcher,
        Pools(_DEFAULT_KIND, settings.warm_slots, settings.spare_vmms),
        memory_mib=description.node.memory_mib,
        starts_at_once=max(cpus // 2, 1),
    )
    sandboxes = Sandboxes(manifests, workers, launcher, slots)
    commands = Commands(sandboxes, slots, workers)
    load = Load(pool, on_lost=slots.close_pools)

    async def join() -> None:
        await sandboxes.synchronised.wait()
        link = Link(channel, description, sandboxes, slots, load, commands, service.ready)
        await asyncio.gather(link.stay_joined(), slots.keep_filled())

    await asyncio.gather(sandboxes.watch(), sandboxes.repair(), load.watch(workers), join())


serving.run("vm", main)
