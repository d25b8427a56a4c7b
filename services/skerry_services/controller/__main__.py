import asyncio
from collections.abc import Callable
from functools import partial

import grpc

from skerry.internal.v1 import controller_pb2_grpc as grpc_pb
from skerry.internal.v1.controller_pb2 import Hello
from skerry.internal.v1.objects_pb2_grpc import add_ObjectServiceServicer_to_server
from skerry_common import renewal, serving, tls
from skerry_common.interceptor import Context
from skerry_services.controller import servicer
from skerry_services.controller.admission import Admission
from skerry_services.controller.gauges import Gauges
from skerry_services.controller.leadership import leading
from skerry_services.controller.objects import Objects
from skerry_services.controller.reconciler import Reconciler
from skerry_store.database import open_database


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    gauges = Gauges()
    url = settings.database_url or ""
    database = await service.resources.enter_async_context(open_database(url))
    own = await renewal.for_control(service)
    await service.listen_locally("standby")
    lead = await service.resources.enter_async_context(leading(url, on_standby=service.ready))
    objects = Objects(settings)
    reconciler = Reconciler(database, objects, lead)
    await reconciler.roster.take_over()

    def vet_local(hello: Hello, context: Context) -> None:
        hello.node.name, hello.dataplane_address = tls.LOCAL_NODE, layout.address("guests")

    admission = Admission(database)
    add_controller = partial(
        grpc_pb.add_ControllerServiceServicer_to_server, servicer.ControllerServicer(reconciler)
    )

    def add_nodes(vet: Callable[[Hello, Context], None], server: grpc.aio.Server) -> None:
        streams = servicer.NodeStreamServicer(reconciler, admission, vet)
        grpc_pb.add_NodeStreamServiceServicer_to_server(streams, server)
        add_ObjectServiceServicer_to_server(servicer.ObjectServicer(objects), server)

    def add_all(server: grpc.aio.Server) -> None:
        add_nodes(servicer.vet_remote, server)
        add_controller(server)

    await service.listen_locally("nodes", partial(add_nodes, vet_local))
    if settings.controller_listen and own:
        await service.listen_on_tcp(settings.controller_listen, add_all, admission.guard, own)
    await service.listen_locally("controller", add_controller)
    await service.ready()
    await asyncio.gather(
        lead.watch(),
        gauges.keep_current(database),
        admission.keep_checking(),
        reconciler.roster.keep_watch(),
        reconciler.drains.keep_following_orders(),
        reconciler.keep_restoring(),
        reconciler.repair(),
        reconciler.keep_time(),
        reconciler.offers.keep_counts_recorded(),
        reconciler.collector.keep_collecting(),
    )


serving.run("controller", main)
