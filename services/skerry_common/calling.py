"""Calls from one service to another."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, TypeVar, cast

import grpc
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_incrementing

from skerry import errors
from skerry.v1 import trace_pb2
from skerry_common import telemetry
from skerry_common.layout import Layout
from skerry_common.tasks import in_background
from skerry_common.tls import CONTROLLER, CREDENTIAL, Identity, Own

Request = TypeVar("Request")
Response = TypeVar("Response")

SPANS_KEY = "skerry-spans-bin"
# The reason with which a data plane turns a call away untouched, so that it can be made again.
NOT_AWAKE = "SANDBOX_NOT_AWAKE"
# The cause with which it ends a VM that goes on elsewhere, so that its callers try again.
MOVED = "it is moving to another node"
# The header with which it takes on a stream of requests, after which that is no longer so.
ACCEPTED = ("skerry-accepted", "1")
# Long enough for the supervisor to restart a service.
RESTART_SECONDS = 10
# How long a starting service waits for the ones that it needs.
START_SECONDS = 600
# Between services. It is the object store's packs that need so much.
MAX_MESSAGE_BYTES = 64 << 20
# gRPC fails a call whose trailers are larger, after the work has been done.
MAX_METADATA_BYTES = 64 << 10
# It slows down as it goes on, or on a slow machine the waiting would starve what is waited for.
POLLING = wait_incrementing(0.05, 0.02, max=2)

# Left to itself, gRPC widens a busy stream's window, and so what a stalled reader makes it hold.
FLOW_OPTIONS = (
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2 << 20),
    ("grpc.http2.max_frame_size", 2 << 20),
)
_OPTIONS = (
    *FLOW_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Notices a peer that vanished without closing its connection.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
)
_REPLICA_OPTIONS = (
    *_OPTIONS,
    # It keeps trying every address, and calls those that answer. The default policy would wait for
    # one that drops packets before it tried the others again.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.keepalive_permit_without_calls", 1),
)


def dial(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, _OPTIONS)


def dial_public(address: str, roots: bytes | None, name: str) -> grpc.aio.Channel:
    options = (*_OPTIONS, ("grpc.ssl_target_name_override", name))
    return grpc.aio.secure_channel(_target([address]), grpc.ssl_channel_credentials(roots), options)


def dial_once(addresses: Sequence[str], own: Identity, peer_name: str) -> grpc.aio.Channel:
    """The peer must prove `peer_name`, so its address can change without a new certificate."""
    options = (*_REPLICA_OPTIONS, ("grpc.ssl_target_name_override", peer_name))
    return grpc.aio.secure_channel(_target(addresses), own.channel_credentials(), options)


def dial_tls(address: str, own: Own, peer_name: str) -> grpc.aio.Channel:
    return _renewing(own, lambda identity: dial_once([address], identity, peer_name))


def dial_controller(layout: Layout, own: Own | None, endpoint: str = "nodes") -> grpc.aio.Channel:
    """With no certificate, the one on this machine."""
    if own is None:
        return dial(layout.address(endpoint))
    return _renewing(own, lambda identity: dial_once(identity.controller, identity, CONTROLLER))


def dial_credential(layout: Layout, own: Own | None, endpoint: str) -> grpc.aio.Channel:
    if own is None:
        return dial(layout.address(endpoint))
    return _renewing(own, lambda identity: dial_once(identity.credential, identity, CREDENTIAL))


def _target(addresses: Sequence[str]) -> str:
    # Without a scheme, gRPC would read a host named "unix" as a socket on this machine.
    if len(addresses) == 1:
        return f"dns:///{addresses[0]}"
    return f"{'ipv6' if addresses[0].startswith('[') else 'ipv4'}:{','.join(addresses)}"


def _renewing(own: Own, dial_as: Callable[[Identity], grpc.aio.Channel]) -> grpc.aio.Channel:
    return cast("grpc.aio.Channel", _RenewingChannel(own, dial_as))


class _RenewingChannel:
    """gRPC fixes a channel's certificate for good, so each new one gets a channel of its own."""

    def __init__(self, own: Own, dial_as: Callable[[Identity], grpc.aio.Channel]) -> None:
        self._own, self._dial_as = own, dial_as
        self._identity = own()
        self._channel = dial_as(self._identity)
        self.unary_unary, self.unary_stream, self.stream_unary, self.stream_stream = (
            partial(self._method, kind)
            for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
        )

    def _method(self, kind: str, *description: Any, **more: Any) -> Callable[..., Any]:
        def start(*arguments: Any, **options: Any) -> Any:
            return getattr(self._current(), kind)(*description, **more)(*arguments, **options)

        return start

    def _current(self) -> grpc.aio.Channel:
        if (identity := self._own()) is not self._identity:
            # Its calls go on until they end.
            in_background(self._channel.close(grace=math.inf))
            self._identity, self._channel = identity, self._dial_as(identity)
        return self._channel

    async def close(self, grace: float | None = None) -> None:
        await self._channel.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def call(
    method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]",
    request: Request,
    *,
    peer: str,
    timeout_seconds: float | None = 120,
    patience_seconds: float = RESTART_SECONDS,
) -> Response:
    """Makes a call that is safe to repeat, and repeats it while `peer` cannot be reached."""

    async def attempt() -> Response:
        sent_ns = time.time_ns()
        pending = method(request, timeout=timeout_seconds, metadata=trace_metadata())
        try:
            response: Response = await pending
        except grpc.aio.AioRpcError as error:
            _absorb_spans(error.trailing_metadata(), sent_ns)
            raise errors.from_rpc(error, "") from None
        _absorb_spans(await pending.trailing_metadata(), sent_ns)
        return response

    with naming_failures(peer):
        # Setting up the retries costs a third as much as a call, and a create makes several.
        try:
            return await attempt()
        except errors.SkerryError as error:
            if not (patience_seconds and errors.is_unreachable(error)):
                raise
        return await AsyncRetrying(
            retry=retry_if_exception(errors.is_unreachable),
            stop=stop_after_delay(patience_seconds),
            wait=POLLING,
            reraise=True,
        )(attempt)


@contextmanager
def naming_failures(peer: str) -> Iterator[None]:
    """Turns a transport's error into one that says who did not answer."""
    try:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise errors.from_rpc(error, "") from None
    except errors.SkerryError as error:
        if error.reason in (errors.UNREACHABLE, "DEADLINE_EXCEEDED"):
            raise errors.UnavailableError(
                f"{peer} is not answering; see `skerry status`, then try again", "SERVICE_DOWN"
            ) from None
        raise


def trace_metadata() -> tuple[tuple[str, str], ...]:
    return tuple(telemetry.outgoing_context().items())


def _absorb_spans(metadata: Any, sent_ns: int) -> None:
    for key, value in metadata or ():
        if key == SPANS_KEY:
            telemetry.absorb(trace_pb2.Trace.FromString(value), sent_ns)
