import asyncio
from functools import partial

import grpc

from skerry.internal.v1 import controller_pb2_grpc as grpc_pb
from skerry.internal.v1.controller_pb2 import Hello
from skerry.internal.v1.objects_pb2_grpc import add_ObjectServiceServicer_to_server
from skerry_common import serving, tls
from skerry_common.interceptor import Context
from skerry_services.controller import servicer
from skerry_services.controller.leadership import leading
from skerry_services.controller.objects import Objects
from skerry_services.controller.reconciler import Reconciler
from skerry_store import nodes
from skerry_store.database import open_database


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    url = settings.database_url or ""
    database = await service.resources.enter_async_context(open_database(url))
    lead = await service.resources.enter_async_context(leading(url))
    await nodes.mark_all_disconnected(database)
    objects = Objects(settings)
    reconciler = Reconciler(database, objects, lead)

    def vet_local(hello: Hello, context: Context) -> None:
        hello.node.name, hello.dataplane_address = tls.LOCAL_NODE, layout.address("guests")

    def add_nodes(streams: servicer.NodeStreamServicer, server: grpc.aio.Server) -> None:
        grpc_pb.add_NodeStreamServiceServicer_to_server(streams, server)
        add_ObjectServiceServicer_to_server(servicer.ObjectServicer(objects), server)

    local = servicer.NodeStreamServicer(reconciler, vet_local)
    await service.listen_locally("nodes", partial(add_nodes, local))
    if settings.controller_listen and (identity := tls.Identity.read(layout.state("controller"))):
        remote = servicer.NodeStreamServicer(reconciler, servicer.vet_remote)
        await service.listen_on_tcp(
            settings.controller_listen, partial(add_nodes, remote), servicer.only_nodes, identity
        )
    add_controller = grpc_pb.add_ControllerServiceServicer_to_server
    await service.listen_locally(
        "controller", partial(add_controller, servicer.ControllerServicer(reconciler))
    )
    await service.ready()
    await asyncio.gather(
        lead.watch(),
        reconciler.roster.keep_watch(),
        reconciler.drains.keep_following_orders(),
        reconciler.keep_restoring(),
        reconciler.repair(),
        reconciler.keep_time(),
        reconciler.offers.keep_counts_recorded(),
        reconciler.collector.keep_collecting(),
    )


serving.run("controller", main)
