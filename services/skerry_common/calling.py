"""Calls from one service to another."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_incrementing

from skerry import errors
from skerry.v1 import trace_pb2
from skerry_common import telemetry
from skerry_common.layout import Layout
from skerry_common.tls import CONTROLLER, Identity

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
    ("grpc.max_metadata_size", 64 << 10),
)


def dial(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, _OPTIONS)


def dial_tls(address: str, own: Identity, peer_name: str) -> grpc.aio.Channel:
    """The peer must prove `peer_name`, so its address can change without a new certificate."""
    options = (*_OPTIONS, ("grpc.ssl_target_name_override", peer_name))
    # Without a scheme, gRPC would read a host named "unix" as a socket on this machine.
    return grpc.aio.secure_channel(f"dns:///{address}", own.channel_credentials(), options)


def dial_controller(layout: Layout, node: Identity | None) -> grpc.aio.Channel:
    """As a node: a remote one with its identity, or the control side's own."""
    return dial_tls(node.controller, node, CONTROLLER) if node else dial(layout.address("nodes"))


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
