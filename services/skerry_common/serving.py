"""The life of a service's process: start, listen, report health, and stop on a signal."""

import asyncio
import gc
import logging
import os
import resource
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health import aio as health

from skerry.errors import FailedPreconditionError
from skerry_common import logs, metrics, telemetry, tls
from skerry_common.calling import FLOW_OPTIONS, MAX_MESSAGE_BYTES
from skerry_common.interceptor import Guard, Interceptor
from skerry_common.settings import Settings, reachable

Register = Callable[[grpc.aio.Server], object]

_GRACE_SECONDS = 1
_EXIT_SECONDS = 20
_OPTIONS = (
    *FLOW_OPTIONS,
    # Otherwise a second server would share a taken port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
)
_INTERNAL_OPTIONS = (*_OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES))

_log = logging.getLogger(__name__)


class Service:
    """What a service's entry point wires things to. All is released when the service stops."""

    def __init__(self, name: str, settings: Settings, resources: AsyncExitStack) -> None:
        self.name = name
        self.settings = settings
        self.layout = self.settings.layout
        self.resources = resources
        self.health = health.HealthServicer()
        self.is_ready = False
        # They have each call after the guard has let it in.
        self.inner_interceptors: list[grpc.aio.ServerInterceptor] = []

    async def listen_locally(self, endpoint: str, register: Register | None = None) -> None:
        """Serves on a Unix socket. Its folder's permissions decide who may call."""
        if self.settings.cluster_secrets and not self.layout.socket(endpoint).parent.exists():
            return  # A replica that runs alone has nobody beside it.
        server = self._server(Interceptor(None, returns_spans=True), register, _INTERNAL_OPTIONS)
        server.add_insecure_port(self.layout.address(endpoint))
        self.layout.socket(endpoint).chmod(0o666)
        await self._start(server)

    async def listen_on_tcp(
        self, address: str, register: Register, guard: Guard, own: tls.Own
    ) -> None:
        """Serves other services, over mutual TLS."""
        server = self._server(Interceptor(guard, returns_spans=True), register, _INTERNAL_OPTIONS)
        _bind(server, address, tls.server_credentials(own))
        await self._start(server)

    async def listen_publicly(
        self, address: str, register: Register, guard: Guard, own: tls.Own | None = None
    ) -> str:
        """Returns where this process can call itself, with no TLS and past the same guard."""
        server = self._server(Interceptor(guard, returns_spans=False), register, _OPTIONS)
        _bind(server, address, tls.server_credentials(own, is_mutual=False) if own else None)
        inward = f"127.0.0.1:{_bind(server, '127.0.0.1:0', None)}" if own else reachable(address)
        await self._start(server)
        return inward

    async def ready(self) -> None:
        self.is_ready = True
        await self.health.set("", health_pb2.HealthCheckResponse.SERVING)

    def _server(
        self,
        interceptor: Interceptor,
        register: Register | None,
        options: Sequence[tuple[str, int]],
    ) -> grpc.aio.Server:
        server = grpc.aio.server(
            interceptors=[interceptor, *self.inner_interceptors], options=options
        )
        self.resources.push_async_callback(interceptor.wind_up, _GRACE_SECONDS)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        if register:
            register(server)
        return server

    async def _start(self, server: grpc.aio.Server) -> None:
        await server.start()
        self.resources.push_async_callback(server.stop, _GRACE_SECONDS)


def _bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> int:
    try:
        if credentials:
            return server.add_secure_port(address, credentials)
        return server.add_insecure_port(address)
    except RuntimeError:
        raise FailedPreconditionError(f"cannot listen on {address}", "PORT_TAKEN") from None


def run(name: str, main: Callable[[Service], Awaitable[None]]) -> None:
    """Runs `main`, and goes on serving after it returns, until SIGTERM."""
    logs.configure(name)
    # Every VM and every running command costs descriptors, and sudo leaves a soft limit of 1024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # A core file would put keys and secrets on disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    settings = Settings()
    flush = telemetry.configure(name, for_prometheus=bool(settings.metrics_listen))
    # Or a full collection would walk every imported module in the middle of some call.
    gc.freeze()
    try:
        asyncio.run(_serve(name, settings, main))
    finally:
        flush()


async def _serve(name: str, settings: Settings, main: Callable[[Service], Awaitable[None]]) -> None:
    async with AsyncExitStack() as resources:
        service = Service(name, settings, resources)
        await service.health.set("", health_pb2.HealthCheckResponse.NOT_SERVING)

        async def live() -> None:
            await _report_on(service)
            await main(service)
            await asyncio.Future()

        life = asyncio.create_task(live())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, life.cancel)
        await asyncio.wait([life])
        service.is_ready = False
        # A dying supervisor sends one for each of its threads.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        failure = None if life.cancelled() else life.exception()
        _limit_exit(failure)
        if failure:
            raise failure


def _limit_exit(cause: BaseException | None) -> None:
    """A process that has stopped serving is not started again until it has ended."""

    def give_up() -> None:
        _log.error("the stop took too long, and was forced. Its cause: %s", cause or "SIGTERM")
        os._exit(1)

    timer = threading.Timer(_EXIT_SECONDS, give_up)
    timer.daemon = True
    timer.start()


async def _report_on(service: Service) -> None:
    metrics.gauge(
        "skerry.service.ready",
        "1 once the service has started, and until it stops",
        lambda: [(int(service.is_ready), {"skerry.service": service.name})],
    )
    if address := service.settings.metrics_address(service.name):
        # Nothing of it is loaded unless it is wanted.
        from skerry_common import probes

        await probes.start(service.resources, address, lambda: service.is_ready)
