import asyncio
from collections.abc import AsyncIterator, Callable

from google.protobuf.empty_pb2 import Empty

from skerry.errors import InvalidArgumentError, PermissionDeniedError, quoted
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1 import controller_pb2_grpc, objects_pb2, objects_pb2_grpc
from skerry_common import formats, ids, tls
from skerry_common.interceptor import Context
from skerry_common.settings import split_address
from skerry_common.tasks import in_background
from skerry_services.controller.admission import Admission
from skerry_services.controller.fleet import Session
from skerry_services.controller.objects import Objects
from skerry_services.controller.reconciler import Reconciler

# Several times what the settings allow.
_MAX_SLOTS = 20_000


class ControllerServicer(controller_pb2_grpc.ControllerServiceServicer):
    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler

    async def OfferSlot(
        self, request: pb.OfferSlotRequest, context: Context
    ) -> pb.OfferSlotResponse:
        return self._reconciler.offers.offer(request.kind)

    async def DeclineSlot(self, request: pb.DeclineSlotRequest, context: Context) -> Empty:
        self._reconciler.offers.take_back(request.slot_id)
        return Empty()

    async def RenewSlots(self, request: pb.RenewSlotsRequest, context: Context) -> Empty:
        in_background(self._reconciler.offers.renew(request))
        return Empty()

    async def ReconcileSandbox(
        self, request: pb.ReconcileSandboxRequest, context: Context
    ) -> Empty:
        await self._reconciler.reconcile(request.sandbox_id)
        return Empty()

    async def ReconcileNodes(self, request: pb.ReconcileNodesRequest, context: Context) -> Empty:
        await self._reconciler.drains.follow_orders()
        return Empty()

    async def CollectGarbage(self, request: pb.CollectGarbageRequest, context: Context) -> Empty:
        self._reconciler.collector.run_soon()
        return Empty()


class ObjectServicer(objects_pb2_grpc.ObjectServiceServicer):
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    async def PutObject(self, request: objects_pb2.PutObjectRequest, context: Context) -> Empty:
        await self._objects.put(request.ticket, request.key, request.content)
        return Empty()

    async def GetObject(
        self, request: objects_pb2.GetObjectRequest, context: Context
    ) -> objects_pb2.Object:
        return objects_pb2.Object(content=await self._objects.get(request.ticket, request.key))


class NodeStreamServicer(controller_pb2_grpc.NodeStreamServiceServicer):
    """`vet` checks or corrects a hello, as befits the way in which the node connected."""

    def __init__(
        self, reconciler: Reconciler, admission: Admission, vet: Callable[[pb.Hello, Context], None]
    ) -> None:
        self._reconciler = reconciler
        self._admission = admission
        self._vet = vet

    async def Join(
        self, request_iterator: AsyncIterator[pb.JoinRequest], context: Context
    ) -> AsyncIterator[pb.JoinResponse]:
        hello = (await anext(request_iterator, pb.JoinRequest())).hello
        self._vet(hello, context)
        # Before its reports are read: a sandbox that seemed missing from them would be failed.
        node = f"node {quoted(hello.node.name)}"
        formats.NODE_PROTOCOL.check(hello.protocol_version, node, "the control side first")
        for count, slot in enumerate(hello.slots):
            _check_slot(slot, count)
        caller = tls.peer(context)
        session = await self._reconciler.roster.admit(hello)
        listener = in_background(self._listen(session, request_iterator))
        try:
            with self._admission.watching(caller, session.close):
                yield pb.JoinResponse(welcome=Empty())
                while command := await session.outbox.get():
                    yield pb.JoinResponse(command=command)
        finally:
            listener.cancel()
            await asyncio.shield(in_background(self._reconciler.roster.dismiss(session)))

    async def Leave(self, request: pb.LeaveRequest, context: Context) -> Empty:
        node = tls.peer(context).node(tls.node_name)
        await self._reconciler.drains.see_off(node or tls.LOCAL_NODE)
        return Empty()

    async def _listen(self, session: Session, messages: AsyncIterator[pb.JoinRequest]) -> None:
        # If a report cannot be recorded the stream ends, and the next hello brings it again.
        try:
            async for message in messages:
                match message.WhichOneof("message"):
                    case "result":
                        session.deliver(message.result)
                    case "report":
                        await self._reconciler.roster.note(session, message.report)
                    case "heartbeat":
                        self._reconciler.roster.answer(session, message.heartbeat)
                    case "slot_ready":
                        _check_slot(message.slot_ready, len(session.slots))
                        session.add_slot(message.slot_ready)
                    case "slot_gone":
                        session.remove_slot(message.slot_gone)
                    case "load":
                        session.note_load(message.load)
        finally:
            session.outbox.put_nowait(None)


def _check_slot(slot: pb.Slot, others: int) -> None:
    """Its id becomes a sandbox's. One that is taken is refused then, by the primary key."""
    if not ids.has_form(ids.SANDBOX_PREFIX, slot.id):
        raise InvalidArgumentError(f"a slot cannot have the id {quoted(slot.id)}")
    if others >= _MAX_SLOTS:
        raise InvalidArgumentError(f"a node cannot have more than {_MAX_SLOTS} slots")


def vet_remote(hello: pb.Hello, context: Context) -> None:
    name = hello.node.name
    if name == tls.LOCAL_NODE or tls.peer_name(context) != tls.node_name(name):
        raise PermissionDeniedError(f"this certificate is not for a node named {quoted(name)}")
    try:
        split_address(hello.dataplane_address)
    except ValueError as error:
        raise InvalidArgumentError(f"the data plane's address is wrong: {error}") from None
