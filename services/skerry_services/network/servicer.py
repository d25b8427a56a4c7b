import asyncio

from google.protobuf.empty_pb2 import Empty

from skerry.internal.v1 import network_pb2, network_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.layout import Layout
from skerry_common.tasks import KeyedLock
from skerry_services.network import namespaces
from skerry_services.network.listeners import Listeners
from skerry_services.network.spares import Spares


class NetworkServicer(network_pb2_grpc.NetworkServiceServicer):
    def __init__(self, layout: Layout, spares: Spares, listeners: Listeners) -> None:
        self._listeners = listeners
        self._layout = layout
        self._spares = spares
        self._turn = KeyedLock()

    async def CreateNamespace(
        self, request: network_pb2.CreateNamespaceRequest, context: Context
    ) -> Empty:
        async with self._turn(request.machine_id):
            if not namespaces.is_assigned(self._layout, request.machine_id):
                namespaces.assign(self._layout, request.machine_id, await self._spares.take())
                self._listeners.note_change(request.machine_id)
        return Empty()

    async def DeleteNamespace(
        self, request: network_pb2.DeleteNamespaceRequest, context: Context
    ) -> Empty:
        async with self._turn(request.machine_id):
            await asyncio.to_thread(namespaces.remove, self._layout, request.machine_id)
            self._listeners.note_change(request.machine_id)
        return Empty()
