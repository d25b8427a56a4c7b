import asyncio
from functools import partial

from skerry.internal.v1.network_pb2_grpc import add_NetworkServiceServicer_to_server
from skerry_common import serving
from skerry_common.installation import Installation
from skerry_services.network import namespaces
from skerry_services.network.listeners import Listeners
from skerry_services.network.servicer import NetworkServicer
from skerry_services.network.spares import Spares


async def main(service: serving.Service) -> None:
    spares = Spares(namespaces.links_for(Installation.read(service.layout).vmm))
    await spares.fill()
    listeners = Listeners(service.layout)
    servicer = NetworkServicer(service.layout, spares, listeners)
    await service.listen_locally("network", partial(add_NetworkServiceServicer_to_server, servicer))
    await service.ready()
    await asyncio.gather(spares.keep_filled(), listeners.keep_handing_over())


serving.run("network", main)
