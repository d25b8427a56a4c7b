"""Nodes: the machines that run sandboxes. All but `list` and `get` need an operator's key."""

import builtins
import uuid
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Self

from skerry._deriving import blocking
from skerry._messages import build
from skerry._transport import Transport
from skerry.v1 import node_pb2

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Node:
    """`protos/skerry/v1/node.proto` describes each field."""

    name: str
    connected: bool
    lost: bool
    draining: bool
    vmm: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    templates: list[str]
    warm_slots: int
    sandbox_count: int
    fingerprint: str

    @classmethod
    def from_message(cls, message: node_pb2.Node) -> Self:
        values = {field.name: getattr(message, field.name) for field in fields(cls)}
        return cls(**{**values, "templates": list(message.templates)})


@dataclass(frozen=True)
class Drain:
    """`protos/skerry/v1/node.proto` describes each field. A dry run has no `start_time`."""

    node: str
    start_time: datetime | None
    total: int
    remaining: int
    problem: str
    warning: str

    @classmethod
    def from_message(cls, message: node_pb2.Drain) -> Self:
        values = {field.name: getattr(message, field.name) for field in fields(cls)}
        began = message.start_time.ToDatetime(UTC) if message.HasField("start_time") else None
        return cls(**{**values, "start_time": began})


class AsyncNodes:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self) -> builtins.list[Node]:
        """Returns them by name."""
        found = await self._transport.pages("ListNodes", node_pb2.ListNodesRequest(), "nodes")
        return [Node.from_message(each) for each in found]

    async def get(self, node: str) -> Node:
        """Finds one by its name."""
        request = build(node_pb2.GetNodeRequest, node=node)
        return Node.from_message(await self._transport.call_repeating("GetNode", request))

    async def drain(self, node: str, *, dry_run: bool = False) -> Drain:
        """Begins to move its sandboxes away, and returns at once."""
        request = build(
            node_pb2.DrainNodeRequest,
            node=node,
            validate_only=dry_run,
            request_id=str(uuid.uuid4()),
        )
        return Drain.from_message(await self._transport.call_repeating("DrainNode", request))

    async def wait_until_drained(
        self, node: str, on_poll: Callable[[Drain], object] = lambda drain: None
    ) -> Drain:
        """What `on_poll` raises ends the wait, and not the drain."""
        request = build(node_pb2.GetDrainRequest, node=node)
        while True:
            drain = Drain.from_message(await self._transport.call_repeating("GetDrain", request))
            on_poll(drain)
            if not drain.remaining:
                return drain
            await self._transport.sleep(_POLL_SECONDS)

    async def undrain(self, node: str) -> Node:
        """Lets it have sandboxes again."""
        request = build(node_pb2.UndrainNodeRequest, node=node, request_id=str(uuid.uuid4()))
        return Node.from_message(await self._transport.call_repeating("UndrainNode", request))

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
