"""Passes calls about the inside of a sandbox on to the data plane of its node.

It works from a service's descriptor, so a new guest operation is not declared here again. Every
request of a relayed service names its sandbox in a field called `sandbox`.
"""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from skerry.errors import FailedPreconditionError
from skerry_common import tls
from skerry_common.calling import dial, dial_tls, naming_failures, trace_metadata
from skerry_common.interceptor import Context, ends_with_caller
from skerry_common.tasks import in_background
from skerry_services.api import requests
from skerry_services.api.auth import caller
from skerry_store import sandboxes
from skerry_store.database import Database
from skerry_store.lifecycle import State


class Relay:
    def __init__(self, database: Database, identity: tls.Identity | None) -> None:
        self._database = database
        self._identity = identity
        # By node: the address that was dialled, and the channel.
        self._channels: dict[str, tuple[str, grpc.aio.Channel]] = {}

    def handler(self, service: ServiceDescriptor) -> grpc.GenericRpcHandler:
        handlers = {method.name: self._method_handler(method) for method in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def _method_handler(self, method: MethodDescriptor) -> Any:
        """Responses pass through as bytes, and are never parsed."""
        path = f"/{method.containing_service.full_name}/{method.name}"

        @ends_with_caller
        async def unary(request: Any, context: Context) -> Any:
            channel, peer = await self._route(request)
            with naming_failures(peer):
                forward: Any = channel.unary_unary(path)
                return await forward(request.SerializeToString(), metadata=trace_metadata())

        async def streaming(request: Any, context: Context) -> AsyncIterator[bytes]:
            channel, peer = await self._route(request)
            forward: Any = channel.unary_stream(path)
            responses = forward(request.SerializeToString(), metadata=trace_metadata())
            try:
                with naming_failures(peer):
                    async for response in responses:
                        yield response
            finally:
                responses.cancel()

        parse = GetMessageClass(method.input_type).FromString
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming, parse)
        return grpc.unary_unary_rpc_method_handler(unary, parse)

    async def _route(self, request: Any) -> tuple[grpc.aio.Channel, str]:
        """Replaces a name in the request by the id, which is all that a node knows."""
        named = requests.reference(request.sandbox)
        route = await sandboxes.find_route(self._database, caller(), named)
        if route is None:
            raise requests.no_such_sandbox(named)
        if route.state != State.RUNNING or not route.node or not route.dataplane_address:
            detail = (
                f"has failed: {route.failure}; delete it and create another"
                if route.state == State.FAILED
                else f"is {route.state}, and only a running one takes commands"
            )
            raise FailedPreconditionError(f"sandbox {named} {detail}", "SANDBOX_NOT_RUNNING")
        request.sandbox = route.id
        channel = self._channel(route.node, route.dataplane_address)
        return channel, f"the data plane of node {route.node}"

    def _channel(self, node: str, address: str) -> grpc.aio.Channel:
        dialled, channel = self._channels.get(node, ("", None))
        if channel and dialled == address:
            return channel
        if channel:
            in_background(channel.close())
        if node == tls.LOCAL_NODE:
            channel = dial(address)
        elif self._identity:
            channel = dial_tls(address, self._identity, tls.node_name(node))
        else:
            raise FailedPreconditionError(f"node {node} is remote; set controller_listen again")
        self._channels[node] = address, channel
        return channel
