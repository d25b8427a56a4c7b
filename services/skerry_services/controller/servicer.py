import asyncio
from collections.abc import AsyncIterator, Callable

from google.protobuf.empty_pb2 import Empty

from skerry.errors import InvalidArgumentError, PermissionDeniedError, quoted
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1 import controller_pb2_grpc
from skerry_common import tls
from skerry_common.interceptor import Context
from skerry_common.settings import split_address
from skerry_common.tasks import in_background
from skerry_services.controller.fleet import Session
from skerry_services.controller.reconciler import Reconciler


class ControllerServicer(controller_pb2_grpc.ControllerServiceServicer):
    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler

    async def ReconcileSandbox(
        self, request: pb.ReconcileSandboxRequest, context: Context
    ) -> Empty:
        await self._reconciler.reconcile(request.sandbox_id)
        return Empty()


class NodeStreamServicer(controller_pb2_grpc.NodeStreamServiceServicer):
    """`vet` checks or corrects a hello, as befits the way in which the node connected."""

    def __init__(self, reconciler: Reconciler, vet: Callable[[pb.Hello, Context], None]) -> None:
        self._reconciler = reconciler
        self._vet = vet

    async def Join(
        self, request_iterator: AsyncIterator[pb.JoinRequest], context: Context
    ) -> AsyncIterator[pb.JoinResponse]:
        hello = (await anext(request_iterator, pb.JoinRequest())).hello
        self._vet(hello, context)
        session = await self._reconciler.admit(hello)
        listener = in_background(self._listen(session, request_iterator))
        try:
            yield pb.JoinResponse(welcome=Empty())
            while command := await session.outbox.get():
                yield pb.JoinResponse(command=command)
        finally:
            listener.cancel()
            await asyncio.shield(in_background(self._reconciler.dismiss(session)))

    async def _listen(self, session: Session, messages: AsyncIterator[pb.JoinRequest]) -> None:
        # If a report cannot be recorded the stream ends, and the next hello brings it again.
        try:
            async for message in messages:
                if message.HasField("result"):
                    session.deliver(message.result)
                else:
                    await self._reconciler.note(session, message.report)
        finally:
            session.outbox.put_nowait(None)


async def only_nodes(context: Context) -> None:
    if not tls.peer_name(context).endswith(tls.node_name("")):
        raise PermissionDeniedError("only a node may join")


def vet_remote(hello: pb.Hello, context: Context) -> None:
    name = hello.node.name
    if name == tls.LOCAL_NODE or tls.peer_name(context) != tls.node_name(name):
        raise PermissionDeniedError(f"this certificate is not for a node named {quoted(name)}")
    try:
        split_address(hello.dataplane_address)
    except ValueError as error:
        raise InvalidArgumentError(f"the data plane's address is wrong: {error}") from None
