from collections.abc import Awaitable, Callable

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry.errors import FailedPreconditionError, NotFoundError
from skerry.v1 import node_pb2 as pb
from skerry.v1 import node_pb2_grpc
from skerry_common import tls
from skerry_common.interceptor import Context
from skerry_common.validation import check_request_id
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import enrolments, nodes, receipts
from skerry_store.database import Database


def register(parts: Parts, server: grpc.aio.Server) -> None:
    node_pb2_grpc.add_NodeServiceServicer_to_server(NodeServicer(parts), server)


class NodeServicer(node_pb2_grpc.NodeServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._controller = parts.controller

    async def ListNodes(
        self, request: pb.ListNodesRequest, context: Context
    ) -> pb.ListNodesResponse:
        page = Page(request.page_size, request.page_token, "nodes", key_form="[a-z0-9.-]{1,200}")
        found = await nodes.page(self._database, page.after, page.fetch)
        items, token = page.cut(found, lambda node: node.name)
        return pb.ListNodesResponse(nodes=items, next_page_token=token)

    async def GetNode(self, request: pb.GetNodeRequest, context: Context) -> pb.Node:
        return await nodes.find(self._database, request.node)

    async def DrainNode(self, request: pb.DrainNodeRequest, context: Context) -> pb.Drain:
        node = await nodes.find(self._database, request.node)
        if not request.validate_only:
            await self._order("drain", nodes.mark_draining, node.name, request.request_id)
        return await self._progress(await nodes.find(self._database, node.name))

    async def GetDrain(self, request: pb.GetDrainRequest, context: Context) -> pb.Drain:
        node = await nodes.find(self._database, request.node)
        if not node.draining:
            raise NotFoundError(f"node {node.name} is not being drained", "DRAIN_NOT_FOUND")
        return await self._progress(node)

    async def UndrainNode(self, request: pb.UndrainNodeRequest, context: Context) -> pb.Node:
        name = (await nodes.find(self._database, request.node)).name
        await self._order("undrain", nodes.mark_undrained, name, request.request_id)
        return await nodes.find(self._database, name)

    async def DeleteNode(self, request: pb.DeleteNodeRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        subject = ("delete node", request.node)
        if await receipts.has(self._database, *subject, request_id=request.request_id):
            return Empty()
        try:
            node = await nodes.find(self._database, request.node)
        except NotFoundError:
            # It may have taken its name, and never connected.
            if "\0" in request.node or not await enrolments.ids_of(self._database, [request.node]):
                raise
            node = pb.Node(name=request.node)
        if node.name == tls.LOCAL_NODE and node.connected:
            raise FailedPreconditionError(
                "the local node is part of the control side; start that with `skerry up --no-node`"
            )
        if node.sandbox_count and not (node.lost or request.force):
            raise FailedPreconditionError(
                f"node {node.name} still has sandboxes ({node.sandbox_count}); drain it first, or "
                "force its deletion and lose them",
                "NOT_EMPTY",
            )
        await self._order("delete", nodes.mark_deleted, node.name, request.request_id)
        return Empty()

    async def _order(
        self,
        verb: str,
        mark: Callable[[Database, str], Awaitable[None]],
        name: str,
        request_id: str,
    ) -> None:
        check_request_id(request_id)
        async with self._database.transaction() as transaction:
            if await receipts.claim(transaction, f"{verb} node", name, request_id=request_id):
                await mark(transaction, name)
        await self._controller.reconcile_nodes()

    async def _progress(self, node: pb.Node) -> pb.Drain:
        drain = await nodes.drain_of(self._database, node.name) or pb.Drain(node=node.name)
        drain.remaining, drain.total = node.sandbox_count, max(drain.total, node.sandbox_count)
        if not node.sandbox_count:
            drain.problem = ""
        elif not node.connected:
            drain.problem = "the node is not connected"
        left = await nodes.memories_left_without(self._database, node)
        counts = (
            [f"{kind} ({count})" for kind, count in vars(left).items() if count] if left else []
        )
        if counts:
            drain.warning = (
                f"no other node can restore memory that was saved under {node.fingerprint}; until "
                f"one joins, these can only be cold booted elsewhere: {', '.join(counts)}"
            )
        return drain
