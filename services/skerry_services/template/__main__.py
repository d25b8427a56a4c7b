from functools import partial

from skerry import limits
from skerry.internal.v1 import dataplane_pb2, gateway_pb2, volume_pb2
from skerry.internal.v1.common_pb2 import Shape, Template
from skerry.internal.v1.template_pb2 import Guest
from skerry.internal.v1.template_pb2_grpc import add_TemplateServiceServicer_to_server
from skerry_common import serving
from skerry_common.calling import START_SECONDS
from skerry_common.installation import Installation
from skerry_common.workers import Workers, call_dataplane, call_gateway, call_volume
from skerry_services.template.servicer import TemplateServicer
from skerry_services.template.snapshots import BaseSnapshots


async def main(service: serving.Service) -> None:
    installation, workers = Installation.read(service.layout), Workers(service.layout)
    vmm = await call_dataplane(
        workers.dataplane.GetVmm, dataplane_pb2.GetVmmRequest(), patience_seconds=START_SECONDS
    )

    async def import_image(image: str) -> int:
        request = volume_pb2.ImportImageRequest(image=image)
        done = await call_volume(workers.volume.ImportImage, request, timeout_seconds=START_SECONDS)
        return done.disk_mib

    await import_image(installation.guest_image)
    base = Template(
        name=limits.DEFAULT_TEMPLATE,
        image=installation.base_image,
        disk_mib=await import_image(installation.base_image),
    )
    authority = await call_gateway(
        workers.gateway.GetAuthority,
        gateway_pb2.GetAuthorityRequest(),
        timeout_seconds=START_SECONDS,
        patience_seconds=START_SECONDS,
    )
    builds = service.layout.state("template") / "builds"
    snapshots = BaseSnapshots(
        workers, installation.guest_image, f"{vmm.fingerprint} {vmm.limits}", authority.root, builds
    )
    await snapshots.recover()
    # A node that cannot boot a VM says so now, and the first create is as fast as any other.
    default = Shape(vcpus=limits.DEFAULT_VCPUS, memory_mib=limits.DEFAULT_MEMORY_MIB)
    await snapshots.ensure(base, default, limits.DEFAULT_DISK_MIB)

    servicer = TemplateServicer(
        [base], snapshots, Guest(image=installation.guest_image, authority=authority.root)
    )
    await service.listen_locally(
        "template", partial(add_TemplateServiceServicer_to_server, servicer)
    )
    await service.ready()


serving.run("template", main)
