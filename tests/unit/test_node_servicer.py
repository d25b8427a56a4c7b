"""An operator's orders to nodes, with no database and no controller."""

from contextlib import nullcontext
from unittest.mock import AsyncMock, Mock

import pytest

from skerry.v1 import node_pb2 as pb
from skerry_services.api import node_servicer


class Receipts:
    def __init__(self):
        self._claimed = set()

    async def has(self, database, *subject, request_id):
        return (subject, request_id) in self._claimed

    async def claim(self, database, *subject, request_id):
        is_new = not await self.has(database, *subject, request_id=request_id)
        self._claimed.add((subject, request_id))
        return is_new


@pytest.fixture
def nodes(monkeypatch):
    nodes = AsyncMock()
    nodes.find.side_effect = lambda database, name: pb.Node(name=name)
    nodes.drain_of.return_value = nodes.memories_left_without.return_value = None
    monkeypatch.setattr(node_servicer, "nodes", nodes)
    monkeypatch.setattr(node_servicer, "receipts", Receipts())
    return nodes


async def test_a_request_id_stands_for_one_order_to_one_node(nodes):
    servicer = node_servicer.NodeServicer(AsyncMock(database=Mock(transaction=nullcontext)))
    for name in ("a", "b", "a"):
        await servicer.DrainNode(pb.DrainNodeRequest(node=name, request_id="upgrade"), None)
        await servicer.UndrainNode(pb.UndrainNodeRequest(node=name, request_id="upgrade"), None)
        await servicer.DeleteNode(pb.DeleteNodeRequest(node=name, request_id="upgrade"), None)
    for mark in (nodes.mark_draining, nodes.mark_undrained, nodes.mark_deleted):
        assert [call.args[1] for call in mark.await_args_list] == ["a", "b"]
