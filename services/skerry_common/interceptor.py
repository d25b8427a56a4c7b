"""What happens around every call that a service answers: a span, a guard, and error mapping."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, NoReturn, TypeAlias, TypeVar
from weakref import WeakSet

import grpc
from google.protobuf.message import DecodeError

from skerry import errors
from skerry.errors import InvalidArgumentError, ResourceExhaustedError, SkerryError
from skerry.v1 import trace_pb2
from skerry_common import logs, metrics, telemetry
from skerry_common.calling import MAX_METADATA_BYTES, SPANS_KEY
from skerry_common.tasks import in_background

T = TypeVar("T")
Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
# Raises unless the caller may use the method, which is given as `PACKAGE.SERVICE/METHOD`.
Guard: TypeAlias = "Callable[[Context, str], Awaitable[None]]"

_log = logging.getLogger(__name__)
_CANCELS = 4
_OPEN_TO_ALL = ("/grpc.health.v1.", "/grpc.reflection.")
_CALLS = metrics.Tally(
    "skerry.calls",
    "Calls that a service has answered, counted as they end",
    ("skerry.service", "rpc.method", "rpc.status"),
)

# gRPC logs a status that it could not send, unless it has already seen that the call ended.
logs.ignore(logging.getLogger("grpc._cython.cygrpc"), grpc.aio.InternalError)


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Lets only a `SkerryError` out. Anything else is logged, and its text kept from the caller."""
    try:
        yield
    except SkerryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ResourceExhaustedError(
                "the node's disk is full; delete sandboxes or free some space", "DISK_FULL"
            ) from None
        _log.exception("unexpected error")
        raise SkerryError(
            f"an internal error ({type(error).__name__}) stopped this call; "
            f"look for trace {telemetry.current_trace_id()} in the stack's logs"
        ) from None


@contextmanager
def _answering(method: str, remote_parent: Mapping[str, str]) -> Iterator[None]:
    """Gives a call its span, counts it, and logs its failure under that span."""
    status = grpc.StatusCode.CANCELLED
    with telemetry.span(method, remote_parent):
        try:
            with explaining_failures():
                yield
            status = grpc.StatusCode.OK
        except SkerryError as error:
            status = error.code
            _log.info("%s: %s: %s", method, error.reason, error)
            raise
        finally:
            _CALLS.add(telemetry.service_name(), method, status.name)


class Interceptor(grpc.aio.ServerInterceptor):
    """Every method but health and reflection passes the guard, so a new one cannot forget it."""

    def __init__(self, guard: "Guard | None", *, returns_spans: bool) -> None:
        self._guard = guard
        self._returns_spans = returns_spans
        self._calls: WeakSet[asyncio.Task[Any]] = WeakSet()

    async def wind_up(self, seconds: float) -> None:
        """A server stops before its calls do, and gRPC logs one that ends just as the loop does."""
        # The first may only begin a call's clean-up, which the next then cuts short.
        for _ in range(_CANCELS):
            if calls := [call for call in self._calls if call.cancel()]:
                await asyncio.wait(calls, timeout=seconds / _CANCELS)
        await asyncio.sleep(0)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith(_OPEN_TO_ALL):
            return handler
        name = handler_call_details.method.removeprefix("/")
        metadata = dict(handler_call_details.invocation_metadata)
        kind = "_".join(
            "stream" if streams else "unary"
            for streams in (handler.request_streaming, handler.response_streaming)
        )
        wrap = self._streaming if handler.response_streaming else self._unary
        handler = handler._replace(**{kind: wrap(getattr(handler, kind), name, metadata)})
        if handler.request_streaming and (parse := handler.request_deserializer):
            return handler._replace(request_deserializer=partial(parsed, parse))
        return handler

    def _unary(self, method: Any, name: str, metadata: Mapping[str, str]) -> Any:
        async def work(request: object, context: Context) -> object:
            logs.note_sandbox_of(request)
            try:
                with _answering(name, metadata):
                    if self._guard:
                        await self._guard(context, name)
                    return await method(request, context)
            except SkerryError as error:
                # Raised from a task, it would be logged again.
                return error

        async def serve(request: object, context: Context) -> object:
            self._note_call()
            with telemetry.collecting() as spans:
                task = in_background(work(request, context))
            # A change that has begun is finished, even if its caller has gone.
            response = await (task if _ends_with_caller(method) else asyncio.shield(task))
            if isinstance(response, SkerryError):
                await _abort(context, response, self._trailers(spans))
            context.set_trailing_metadata(self._trailers(spans))
            return response

        return serve

    def _streaming(self, method: Any, name: str, metadata: Mapping[str, str]) -> Any:
        async def serve(request: object, context: Context) -> None:
            self._note_call()
            logs.note_sandbox_of(request)
            try:
                with _answering(name, metadata):
                    if self._guard:
                        await self._guard(context, name)
                    async with aclosing(method(request, context)) as responses:
                        await _write_all(responses, context)
            except SkerryError as error:
                await _abort(context, error, ())

        return serve

    def _note_call(self) -> None:
        if task := asyncio.current_task():
            self._calls.add(task)

    def _trailers(self, spans: trace_pb2.Trace) -> tuple[tuple[str, bytes], ...]:
        if not self._returns_spans:
            return ()
        # The other half is left for an error.
        return ((SPANS_KEY, telemetry.serialize(spans, MAX_METADATA_BYTES // 2)),)


def parsed(parse: Callable[[bytes], T], request: bytes) -> T:
    """For what the API relays unread, which is the caller's fault if it is malformed."""
    try:
        return parse(request)
    except DecodeError:
        raise InvalidArgumentError("a request is not the message that this method takes") from None


def ends_with_caller(method: Any) -> Any:
    """Marks a unary method that may wait without end, and so is cancelled when its caller is."""
    method.ends_with_caller = True
    return method


def _ends_with_caller(method: object) -> bool:
    return getattr(method, "ends_with_caller", False)


async def _write_all(responses: AsyncIterator[object], context: Context) -> None:
    async for response in responses:
        try:
            await context.write(response)
        except grpc.aio.InternalError:
            return  # The caller has gone.


async def _abort(
    context: Context, error: SkerryError, trailers: tuple[tuple[str, bytes], ...]
) -> NoReturn:
    details = (errors.STATUS_DETAILS_KEY, errors.to_status_details(error))
    await context.abort(error.code, str(error), (*trailers, details))
