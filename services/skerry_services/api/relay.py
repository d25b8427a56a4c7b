"""Passes calls about the inside of a sandbox on to the data plane of its node.

It works from a service's descriptor, so a new guest operation is not declared here again. Every
request of a relayed service names its sandbox in a field called `sandbox`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from skerry.errors import FailedPreconditionError
from skerry_common import tls
from skerry_common.calling import NOT_AWAKE, dial, dial_tls, naming_failures, trace_metadata
from skerry_common.interceptor import Context, ends_with_caller
from skerry_common.tasks import in_background
from skerry_services.api import requests
from skerry_services.api.auth import caller
from skerry_services.api.intents import Intents
from skerry_store import sandboxes
from skerry_store.database import Database
from skerry_store.lifecycle import ASLEEP, State, Verb

T = TypeVar("T")

# Others may be putting the sandbox to sleep as fast as this wakes it.
_TRIES = 12


class Relay:
    def __init__(self, database: Database, intents: Intents, identity: tls.Identity | None) -> None:
        self._database = database
        self._intents = intents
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
            async def attempt(channel: grpc.aio.Channel) -> Any:
                forward: Any = channel.unary_unary(path)
                return await forward(request.SerializeToString(), metadata=trace_metadata())

            return (await self._once_awake(request, attempt))[0]

        async def streaming(request: Any, context: Context) -> AsyncIterator[bytes]:
            with ExitStack() as calls:

                async def attempt(channel: grpc.aio.Channel) -> tuple[Any, Any]:
                    forward: Any = channel.unary_stream(path)
                    responses = forward(request.SerializeToString(), metadata=trace_metadata())
                    calls.callback(responses.cancel)
                    return responses, await responses.read()

                (responses, response), peer = await self._once_awake(request, attempt)
                with naming_failures(peer):
                    while response is not grpc.aio.EOF:
                        yield response
                        response = await responses.read()

        parse = GetMessageClass(method.input_type).FromString
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(streaming, parse)
        return grpc.unary_unary_rpc_method_handler(unary, parse)

    async def _once_awake(
        self, request: Any, attempt: Callable[[grpc.aio.Channel], Awaitable[T]]
    ) -> tuple[T, str]:
        """Wakes the sandbox if need be. Returns the answer, and who gave it.

        A name in the request is replaced by the id, which is all that a node knows.
        """
        named = requests.reference(request.sandbox)
        for tries_left in reversed(range(_TRIES)):
            route = await sandboxes.find_route(self._database, caller(), request.sandbox)
            if route is None:
                raise requests.no_such_sandbox(named)
            request.sandbox = route.id
            if route.state == State.RUNNING and route.node and route.dataplane_address:
                peer = f"the data plane of node {route.node}"
                try:
                    with naming_failures(peer):
                        return await attempt(
                            self._channel(route.node, route.dataplane_address)
                        ), peer
                except FailedPreconditionError as error:
                    # It may be on its way to sleep, which the database will say when it is there.
                    if error.reason != NOT_AWAKE:
                        raise
                    if not tries_left:
                        raise FailedPreconditionError(str(error), "SANDBOX_NOT_RUNNING") from None
                await self._intents.settle(route.id)
            elif route.state in ASLEEP and route.wakes:
                await asyncio.shield(in_background(self._intents.operate(route.id, Verb.RESUME)))
            elif route.state == State.RESUMING:
                await self._intents.settle(route.id)
            else:
                break
        assert route is not None
        detail = f"is {route.state}, and only a running one takes commands"
        if route.state == State.FAILED:
            detail = f"has failed: {route.failure}; reboot it from its disk, or delete it"
        raise FailedPreconditionError(f"sandbox {named} {detail}", "SANDBOX_NOT_RUNNING")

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
