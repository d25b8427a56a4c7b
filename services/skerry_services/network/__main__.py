from functools import partial

from skerry.internal.v1.network_pb2_grpc import add_NetworkServiceServicer_to_server
from skerry_common import serving
from skerry_common.installation import Installation
from skerry_services.network import namespaces
from skerry_services.network.servicer import NetworkServicer
from skerry_services.network.spares import Spares


async def main(service: serving.Service) -> None:
    spares = Spares(namespaces.links_for(Installation.read(service.layout).vmm))
    await spares.fill()
    servicer = NetworkServicer(service.layout, spares)
    await service.listen_locally("network", partial(add_NetworkServiceServicer_to_server, servicer))
    await service.ready()
    await spares.keep_filled()


serving.run("network", main)
