"""The two ways to talk to the API: on an event loop, and blocking.

The blocking one offers the same coroutines, but none of them ever suspends. `drive` can so run the
client's async code to its end on the caller's own thread, with no event loop.
"""

import asyncio
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_fixed

from skerry import errors, limits
from skerry._pem import read_certificates
from skerry._sending import send_all
from skerry._services import METHODS, kind_of, path_of
from skerry.config import Connection, is_loopback

T = TypeVar("T")
# If a stream of requests raises, its call is cancelled, and raises the same.
Request = Message | AsyncIterator[Message]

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


def is_outage(error: BaseException) -> bool:
    """Also of a service behind the API, such as a node's data plane."""
    return isinstance(error, errors.UnavailableError)


def _is_too_soon(error: BaseException) -> bool:
    return getattr(error, "reason", "") == errors.RATE_LIMITED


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
        has_roots = connection.uses_tls and connection.ca_file
        self._roots = read_certificates(Path(connection.ca_file), "ca_file") if has_roots else None

    async def call(self, method: str, request: Request) -> Any:
        if isinstance(request, Message):
            with self._explaining([]):
                response = await self._unary(self._method(method), request)
        else:
            with self._calling(method, request) as call:
                response = await self._result(call)
        self._was_reached = True
        return response

    async def stream(
        self, method: str, request: Request, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        """`timeout` is for the whole of a call that has one request."""
        with self._calling(method, request, timeout) as responses:
            while (response := await self._read(responses)) is not None:
                self._was_reached = True
                yield response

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
            sleep=self.sleep,
            retry=retry_if_exception(when) | retry_if_exception(_is_too_soon),
            stop=has_tried_enough,
            wait=wait_fixed(_RETRY_PAUSE_SECONDS),
            reraise=True,
        )(once)

    async def call_repeating(
        self, method: str, request: Message, when: Callable[[BaseException], bool] = _is_passing
    ) -> Any:
        return await self.repeating(lambda: self.call(method, request), when)

    async def open_stream(
        self,
        method: str,
        request: Message,
        when: Callable[[BaseException], bool] = _is_passing,
        timeout: float | None = None,
    ) -> tuple[Any, AsyncGenerator[Any, None]]:
        """Returns the first response and the rest. The call is repeated until that one comes."""

        async def attempt() -> tuple[Any, AsyncGenerator[Any, None]]:
            responses = self.stream(method, request, timeout)
            return await anext(responses), responses

        return await self.repeating(attempt, when)

    async def pages(
        self,
        method: str,
        request: Any,
        field: str,
        limit: int = 0,
        check: Callable[[Any], None] = lambda page: None,
    ) -> list[Any]:
        """Returns the items of every page, or the first `limit` of them."""
        items: list[Any] = []
        while True:
            request.page_size = min(limit - len(items), limits.MAX_PAGE_SIZE) if limit else 0
            page = await self.call_repeating(method, request)
            check(page)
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
    def _start(
        self, method: Any, requests: AsyncIterator[Message], failures: list[BaseException]
    ) -> Any:
        """Returns the call. What `requests` raises is added to `failures`, and cancels it."""

    @abstractmethod
    async def _result(self, call: Any) -> Any: ...

    @abstractmethod
    async def _unary(self, method: Any, request: Any) -> Any: ...

    @abstractmethod
    async def _read(self, responses: Any) -> Any: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    def _method(self, name: str) -> Any:
        """The channel is opened late, because an async one belongs to the loop that opens it."""
        if self._channel is None:
            options = (
                ("grpc.enable_http_proxy", int(not is_loopback(self._target))),
                ("grpc.initial_reconnect_backoff_ms", 100),
                ("grpc.max_reconnect_backoff_ms", 1000),
                ("grpc.keepalive_time_ms", 30_000),
                ("grpc.http2.max_pings_without_data", 0),
            )
            target = f"dns:///{self._target}"
            self._channel = (
                self._grpc().secure_channel(
                    target, grpc.ssl_channel_credentials(self._roots), options
                )
                if self._connection.uses_tls
                else self._grpc().insecure_channel(target, options)
            )
        if name not in self._methods:
            method = METHODS[name]
            self._methods[name] = getattr(self._channel, kind_of(method))(
                path_of(method),
                GetMessageClass(method.input_type).SerializeToString,
                GetMessageClass(method.output_type).FromString,
            )
        return self._methods[name]

    @contextmanager
    def _calling(
        self, method: str, request: Request, timeout: float | None = None
    ) -> Iterator[Any]:
        failures: list[BaseException] = []
        if isinstance(request, Message):
            call = self._method(method)(request, metadata=self._metadata, timeout=timeout)
        else:
            call = self._start(self._method(method), request, failures)
        try:
            with self._explaining(failures):
                yield call
        finally:
            call.cancel()

    @contextmanager
    def _explaining(self, failures: list[BaseException]) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, grpc.FutureCancelledError, asyncio.CancelledError) as error:
            if failures:
                raise failures[0] from None
            if isinstance(error, grpc.RpcError):
                raise self._translate(error) from None
            raise

    def _translate(self, error: grpc.RpcError) -> errors.SkerryError:
        if "connect" not in (error.details() or "") and "resol" not in (error.details() or ""):
            self._was_reached = True
        if re.search("CERTIFICATE_VERIFY_FAILED|Hostname Verification", error.details() or ""):
            return errors.UnavailableError(
                f"the certificate at {self.url} is not trusted, has expired or is for another "
                "name; for a private authority, set SKERRY_CA_FILE",
                "CERTIFICATE_REFUSED",
            )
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

    def _start(
        self, method: Any, requests: AsyncIterator[Message], failures: list[BaseException]
    ) -> Any:
        call = method(metadata=self._metadata)
        encoded = (request.SerializeToString() async for request in requests)
        sending = asyncio.create_task(send_all(call, encoded, failures))
        call.add_done_callback(lambda _: sending.cancel())
        return call

    async def _result(self, call: Any) -> Any:
        return await call

    async def _unary(self, method: Any, request: Any) -> Any:
        return await method(request, metadata=self._metadata)

    async def _read(self, responses: Any) -> Any:
        response = await responses.read()
        return None if response is grpc.aio.EOF else response

    async def sleep(self, seconds: float) -> None:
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

    def _start(
        self, method: Any, requests: AsyncIterator[Message], failures: list[BaseException]
    ) -> Any:
        def pull() -> Message | None:
            try:
                return drive(anext(requests, None))
            except Exception as error:
                failures.append(error)
                raise

        # gRPC pulls on a thread of its own.
        return getattr(method, "future", method)(iter(pull, None), metadata=self._metadata)

    async def _result(self, call: Any) -> Any:
        return call.result()

    async def _unary(self, method: Any, request: Any) -> Any:
        return method(request, metadata=self._metadata)

    async def _read(self, responses: Any) -> Any:
        return next(responses, None)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
