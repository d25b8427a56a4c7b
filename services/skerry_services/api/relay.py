"""Passes calls about the inside of a sandbox on to the data plane of its node.

It works from a service's descriptor, so a new guest operation is not declared here again. Every
request of a relayed service, or the first of a stream, names its sandbox in a field called
`sandbox`. Fields called `user` and `cwd` get the sandbox's defaults. A request that has a field
called `root` may name a volume instead.
"""

import asyncio
import posixpath
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from skerry._sending import send, send_all
from skerry._services import kind_of, path_of
from skerry.errors import FailedPreconditionError, InvalidArgumentError
from skerry_common import ids, tls
from skerry_common.calling import (
    ACCEPTED,
    NOT_AWAKE,
    dial,
    dial_tls,
    naming_failures,
    trace_metadata,
)
from skerry_common.interceptor import Context, ends_with_caller, parsed
from skerry_common.tasks import in_background
from skerry_services.api import keepers, requests
from skerry_services.api.auth import admit, caller
from skerry_services.api.intents import Intents
from skerry_store import routes, volumes
from skerry_store.database import Database
from skerry_store.lifecycle import ASLEEP, State, Verb

T = TypeVar("T")

# Others may be putting the sandbox to sleep as fast as this wakes it.
_TRIES = 12
_WAKE_NOTHING = ("GetSandboxMetrics",)


class Relay:
    def __init__(self, database: Database, intents: Intents, own: tls.Own | None) -> None:
        self._database = database
        self._intents = intents
        self._own = own
        # By node: the address that was dialled, and the channel.
        self._channels: dict[str, tuple[str, grpc.aio.Channel]] = {}

    def handler(self, service: ServiceDescriptor) -> grpc.GenericRpcHandler:
        handlers = {method.name: self._method_handler(method) for method in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    async def forward(
        self,
        project_id: str,
        method: MethodDescriptor,
        first: Any,
        rest: AsyncIterator[bytes] | None,
    ) -> AsyncGenerator[bytes, None]:
        """Any but the first request, and every response, pass as bytes and are never parsed.

        A method that takes a stream sends its headers once it has accepted the first request. Until
        then nothing more is sent, so the call can be made again when the sandbox has woken.
        """
        failures: list[BaseException] = []
        with ExitStack() as calls:

            async def attempt(channel: grpc.aio.Channel) -> tuple[Any, Any]:
                path, metadata = path_of(method), trace_metadata()
                if rest is None:
                    call: Any = channel.unary_stream(path)(
                        first.SerializeToString(), metadata=metadata
                    )
                    calls.callback(call.cancel)
                    return call, await call.read()
                call = channel.stream_stream(path)(metadata=metadata)
                calls.callback(call.cancel)
                await send(call, first.SerializeToString())
                if ACCEPTED not in tuple(await call.initial_metadata()):
                    return call, await call.read()
                calls.callback(in_background(send_all(call, rest, failures)).cancel)
                return call, None

            (call, response), peer = await self._once_awake(
                project_id, first, attempt, may_wake=method.name not in _WAKE_NOTHING
            )
            with naming_failures(peer), _blaming(failures):
                if response is None:
                    response = await call.read()
                while response is not grpc.aio.EOF:
                    yield response
                    response = await call.read()

    def _method_handler(self, method: MethodDescriptor) -> Any:
        parse = GetMessageClass(method.input_type).FromString

        async def streaming(request: Any, context: Context) -> AsyncGenerator[bytes, None]:
            rest = aiter(request) if method.client_streaming else None
            first = parsed(parse, await anext(rest, b"") if rest else request)
            await admit(self._database, first)
            async with aclosing(
                self.forward(caller().project_id, method, first, rest)
            ) as responses:
                async for response in responses:
                    yield response

        @ends_with_caller
        async def unary(request: Any, context: Context) -> bytes:
            (response,) = [each async for each in streaming(request, context)]
            return response

        make = getattr(grpc, f"{kind_of(method)}_rpc_method_handler")
        return make(streaming if method.server_streaming else unary)

    async def _once_awake(
        self,
        project_id: str,
        request: Any,
        attempt: Callable[[grpc.aio.Channel], Awaitable[T]],
        *,
        may_wake: bool,
    ) -> tuple[T, str]:
        """Wakes the sandbox if need be. Returns the answer, and who gave it."""
        named = requests.reference(request.sandbox)
        volume_id = hasattr(request, "root") and ids.has_form(volumes.ID_PREFIX, named) and named
        if volume_id and request.root:
            raise InvalidArgumentError("a volume is its own root; leave root out")
        for tries_left in reversed(range(_TRIES)):
            if volume_id:
                request.sandbox, request.root = await keepers.holder(
                    self._database, self._intents, volume_id
                )
                named = f"{request.sandbox}, which holds the volume,"
            route = await routes.find(self._database, project_id, request.sandbox)
            if volume_id and tries_left and (route is None or route.state == State.DELETING):
                continue
            if route is None:
                raise requests.no_such_sandbox(named)
            if tries_left == _TRIES - 1 and not volume_id:
                _complete(request, route)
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
            elif route.state in ASLEEP and route.wakes and may_wake:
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
        elif self._own:
            channel = dial_tls(address, self._own, tls.node_name(node))
        else:
            raise FailedPreconditionError(f"node {node} is remote; set controller_listen again")
        self._channels[node] = address, channel
        return channel


def _complete(request: Any, route: routes.Route) -> None:
    """A node knows a sandbox by its id alone, and knows nothing of its defaults."""
    request.sandbox = route.id
    if route.user and hasattr(request, "user"):
        request.user = request.user or route.user
    # Under a root of the caller's, the sandbox's own folder would mean another.
    has_own_start = (
        getattr(request, "root", "") or getattr(request, "cwd", "~").split("/")[0] == "~"
    )
    if route.cwd and not has_own_start:
        request.cwd = posixpath.join(route.cwd, request.cwd) if request.cwd else route.cwd


@contextmanager
def _blaming(failures: list[BaseException]) -> Iterator[None]:
    """A call that was cancelled because its requests failed raises what they raised."""
    try:
        yield
    except asyncio.CancelledError:
        if failures:
            raise failures[0] from None
        raise
