"""Nodes: the machines that run sandboxes. All but `list` and `get` need an operator's key."""

import builtins
import uuid
from collections.abc import Callable

from skerry._deriving import blocking
from skerry._messages import build
from skerry._transport import Transport
from skerry.v1 import node_pb2
from skerry.v1.node_pb2 import Drain, Node

_POLL_SECONDS = 0.5


class AsyncNodes:
    """`protos/skerry/v1/node.proto` describes the fields of what these return."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self) -> builtins.list[Node]:
        """Returns them by name."""
        return await self._transport.pages("ListNodes", node_pb2.ListNodesRequest(), "nodes")

    async def get(self, node: str) -> Node:
        """Finds one by its name."""
        found: Node = await self._transport.call_repeating(
            "GetNode", build(node_pb2.GetNodeRequest, node=node)
        )
        return found

    async def drain(self, node: str, *, dry_run: bool = False) -> Drain:
        """Begins to move its sandboxes away, and returns at once."""
        request = build(
            node_pb2.DrainNodeRequest,
            node=node,
            validate_only=dry_run,
            request_id=str(uuid.uuid4()),
        )
        drain: Drain = await self._transport.call_repeating("DrainNode", request)
        return drain

    async def wait_until_drained(
        self, node: str, on_poll: Callable[[Drain], object] = lambda drain: None
    ) -> Drain:
        """What `on_poll` raises ends the wait, and not the drain."""
        request = build(node_pb2.GetDrainRequest, node=node)
        while True:
            drain: Drain = await self._transport.call_repeating("GetDrain", request)
            on_poll(drain)
            if not drain.remaining:
                return drain
            await self._transport.sleep(_POLL_SECONDS)

    async def undrain(self, node: str) -> Node:
        """Lets it have sandboxes again."""
        request = build(node_pb2.UndrainNodeRequest, node=node, request_id=str(uuid.uuid4()))
        found: Node = await self._transport.call_repeating("UndrainNode", request)
        return found

    async def delete(self, node: str, *, force: bool = False) -> None:
        """Takes it out of the installation. `force` gives up the sandboxes that it still has."""
        request = build(
            node_pb2.DeleteNodeRequest, node=node, force=force, request_id=str(uuid.uuid4())
        )
        await self._transport.call_repeating("DeleteNode", request)


class Nodes:
    def __init__(self, inner: AsyncNodes) -> None:
        self._inner = inner

    list = blocking(AsyncNodes.list)
    get = blocking(AsyncNodes.get)
    drain = blocking(AsyncNodes.drain)
    wait_until_drained = blocking(AsyncNodes.wait_until_drained)
    undrain = blocking(AsyncNodes.undrain)
    delete = blocking(AsyncNodes.delete)
