"""The two ways to talk to the API: on an event loop, and blocking.

The blocking one offers the same coroutines, but none of them ever suspends. `drive` can so run the
client's async code to its end on the caller's own thread, with no event loop.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_fixed

from skerry import errors, limits
from skerry.config import Connection, is_loopback
from skerry.v1 import (
    audit_pb2_grpc,
    checkpoint_pb2_grpc,
    node_pb2_grpc,
    process_pb2_grpc,
    sandbox_pb2_grpc,
    secret_pb2_grpc,
)

T = TypeVar("T")

_RETRY_PAUSE_SECONDS = 0.2
# Enough to ride out the restart of a service. An address that never answered gets fewer.
_ATTEMPTS = 75
_FIRST_CONTACT_ATTEMPTS = 2


def drive(work: Coroutine[Any, Any, T] | Awaitable[T]) -> T:
    try:
        next(work.__await__())
    except StopIteration as done:
        result: T = done.value
        return result
    raise errors.InvalidArgumentError("the blocking client cannot await; use AsyncClient")


def _is_passing(error: BaseException) -> bool:
    """In each case the call may have been carried out, and only repeating it will tell."""
    return getattr(error, "reason", "") in (errors.UNREACHABLE, "DATABASE_DOWN")


class Transport(ABC):
    def __init__(self, connection: Connection) -> None:
        self.url = connection.url
        self._connection = connection
        self._metadata = (("authorization", f"Bearer {connection.api_key}"),)
        self._was_reached = False
        self._channel: Any = None
        self._methods: dict[str, Any] = {}
        # Gives a malformed URL its error here, and not at the first call.
        self._target = connection.target

    async def call(self, method: str, request: Message) -> Any:
        try:
            response = await self._unary(self._method(method), request)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        self._was_reached = True
        return response

    async def stream(self, method: str, request: Message) -> AsyncGenerator[Any, None]:
        responses = self._method(method)(request, metadata=self._metadata)
        try:
            while (response := await self._read(responses)) is not None:
                self._was_reached = True
                yield response
        except grpc.RpcError as error:
            raise self._translate(error) from None
        finally:
            responses.cancel()

    async def repeating(
        self,
        attempt: Callable[[], Awaitable[T]],
        when: Callable[[BaseException], bool] = _is_passing,
    ) -> T:
        """For work that is safe to repeat."""

        def has_tried_enough(state: RetryCallState) -> bool:
            limit = _ATTEMPTS if self._was_reached else _FIRST_CONTACT_ATTEMPTS
            return state.attempt_number >= limit

        async def once() -> T:
            return await attempt()

        return await AsyncRetrying(
            sleep=self._sleep,
            retry=retry_if_exception(when),
            stop=has_tried_enough,
            wait=wait_fixed(_RETRY_PAUSE_SECONDS),
            reraise=True,
        )(once)

    async def call_repeating(self, method: str, request: Message) -> Any:
        return await self.repeating(lambda: self.call(method, request))

    async def pages(self, method: str, request: Any, field: str, limit: int = 0) -> list[Any]:
        """Returns the items of every page, or the first `limit` of them."""
        items: list[Any] = []
        while True:
            request.page_size = min(limit - len(items), limits.MAX_PAGE_SIZE) if limit else 0
            page = await self.call_repeating(method, request)
            items.extend(getattr(page, field))
            if not page.next_page_token or 0 < limit <= len(items):
                return items
            request.page_token = page.next_page_token

    async def close(self) -> None:
        channel, self._channel, self._methods = self._channel, None, {}
        if channel is not None and (closing := channel.close()) is not None:
            await closing

    @abstractmethod
    def alongside(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        """Runs `work` concurrently, and returns what abandons it."""

    @abstractmethod
    async def off_loop(self, blocking: Callable[[], T]) -> T:
        """Calls something that may block for long, without holding up other work."""

    @abstractmethod
    def _grpc(self) -> Any: ...

    @abstractmethod
    async def _unary(self, method: Any, request: Message) -> Any: ...

    @abstractmethod
    async def _read(self, responses: Any) -> Any: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    def _method(self, name: str) -> Any:
        """The channel is opened late, because an async one belongs to the loop that opens it."""
        if not self._methods:
            options = (
                ("grpc.enable_http_proxy", int(not is_loopback(self._target))),
                ("grpc.initial_reconnect_backoff_ms", 100),
                ("grpc.max_reconnect_backoff_ms", 1000),
                ("grpc.keepalive_time_ms", 30_000),
                ("grpc.http2.max_pings_without_data", 0),
            )
            target = f"dns:///{self._target}"
            channel = self._channel = (
                self._grpc().secure_channel(target, grpc.ssl_channel_credentials(), options)
                if self._connection.uses_tls
                else self._grpc().insecure_channel(target, options)
            )
            self._methods = {
                **vars(sandbox_pb2_grpc.SandboxServiceStub(channel)),
                **vars(process_pb2_grpc.ProcessServiceStub(channel)),
                **vars(checkpoint_pb2_grpc.CheckpointServiceStub(channel)),
                **vars(secret_pb2_grpc.SecretServiceStub(channel)),
                **vars(audit_pb2_grpc.AuditServiceStub(channel)),
                **vars(node_pb2_grpc.NodeServiceStub(channel)),
            }
        return self._methods[name]

    def _translate(self, error: grpc.RpcError) -> errors.SkerryError:
        if "connect" not in (error.details() or "") and "resol" not in (error.details() or ""):
            self._was_reached = True
        return errors.from_rpc(
            error,
            f"Skerry is not answering at {self.url}; start it with `sudo skerry up --detach`, "
            "or check SKERRY_URL",
        )


class AsyncTransport(Transport):
    def alongside(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        return asyncio.create_task(work).cancel

    async def off_loop(self, blocking: Callable[[], T]) -> T:
        return await asyncio.to_thread(blocking)

    def _grpc(self) -> Any:
        return grpc.aio

    async def _unary(self, method: Any, request: Message) -> Any:
        return await method(request, metadata=self._metadata)

    async def _read(self, responses: Any) -> Any:
        response = await responses.read()
        return None if response is grpc.aio.EOF else response

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class BlockingTransport(Transport):
    def alongside(self, work: Coroutine[Any, Any, None]) -> Callable[[], object]:
        # A thread cannot be stopped. This one ends with its work, and never holds up an exit.
        threading.Thread(target=drive, args=(work,), daemon=True).start()
        return lambda: None

    async def off_loop(self, blocking: Callable[[], T]) -> T:
        return blocking()

    def _grpc(self) -> Any:
        return grpc

    async def _unary(self, method: Any, request: Message) -> Any:
        return method(request, metadata=self._metadata)

    async def _read(self, responses: Any) -> Any:
        return next(responses, None)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
