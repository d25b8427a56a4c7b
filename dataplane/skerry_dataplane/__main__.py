import asyncio
from functools import partial

import grpc

from skerry.errors import PermissionDeniedError
from skerry.internal.v1 import volume_pb2, volume_pb2_grpc
from skerry.internal.v1.dataplane_pb2_grpc import add_DataplaneServiceServicer_to_server
from skerry_common import renewal, serving, tls
from skerry_common.calling import START_SECONDS, dial
from skerry_common.installation import Installation
from skerry_common.interceptor import Context
from skerry_common.workers import call_volume
from skerry_dataplane import file_servicer, port_servicer, process_servicer, reclaiming
from skerry_dataplane.machines import Machines
from skerry_dataplane.metrics import Metrics
from skerry_dataplane.servicer import DataplaneServicer
from skerry_dataplane.vmm import create_driver


async def only_the_api(context: Context, method: str) -> None:
    """Every node holds a certificate from the same authority, and none may enter another's VMs."""
    if tls.peer_name(context) != tls.API:
        raise PermissionDeniedError("only the API may call a data plane")


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    installation = Installation.read(layout)
    machines = Machines(layout, create_driver(installation, settings), installation.uid_base)
    # The jails are in the pool, which is mounted once the volume service answers.
    async with dial(layout.address("volume")) as channel:
        volume = volume_pb2_grpc.VolumeServiceStub(channel)
        await call_volume(
            volume.GetPool, volume_pb2.GetPoolRequest(), patience_seconds=START_SECONDS
        )
    await machines.adopt()

    metrics = Metrics(machines)

    def guests(server: grpc.aio.Server) -> None:
        metrics.register(server)
        for module in (process_servicer, file_servicer, port_servicer):
            module.register(machines, server)

    if own := await renewal.for_node(service):
        await service.listen_on_tcp(settings.dataplane_listen, guests, only_the_api, own)
    else:
        await service.listen_locally("guests", guests)
    servicer = DataplaneServicer(machines)
    await service.listen_locally(
        "dataplane", partial(add_DataplaneServiceServicer_to_server, servicer)
    )
    await service.ready()
    await asyncio.gather(reclaiming.keep_reclaiming(machines), metrics.keep_sampling())


serving.run("dataplane", main)
