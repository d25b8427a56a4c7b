"""What `metrics_listen` serves: `/metrics` for Prometheus, and `/healthz` and `/readyz`.

It is not built on aiohttp, which most services have no other use for and which is slow to load.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress
from http import HTTPStatus

import h11
from prometheus_client import generate_latest

from skerry.errors import FailedPreconditionError
from skerry_common.settings import split_address
from skerry_common.tasks import in_background

MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 30
_MAX_REQUEST_BYTES = 16 << 10
_HEADERS = [("Content-Type", "text/plain; version=0.0.4; charset=utf-8"), ("Connection", "close")]


async def start(resources: AsyncExitStack, address: str, is_ready: Callable[[], bool]) -> None:
    probes = _Probes(resources.enter_context(ThreadPoolExecutor(1)), is_ready)
    try:
        server = await asyncio.start_server(probes.accept, *split_address(address))
    except OSError:
        raise FailedPreconditionError(f"cannot listen on {address}", "PORT_TAKEN") from None
    resources.callback(server.close)


class _Probes:
    def __init__(self, scrapes: ThreadPoolExecutor, is_ready: Callable[[], bool]) -> None:
        self._scrapes = scrapes
        self._is_ready = is_ready
        # Oldest first.
        self._open: list[asyncio.Task[None]] = []

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The oldest makes room, so idle connections cannot fail a probe and cause a restart."""
        self._open = [task for task in self._open if not task.done()]
        if len(self._open) >= MAX_CONNECTIONS:
            self._open.pop(0).cancel()
        self._open.append(in_background(self._serve(reader, writer)))
        self._open[-1].add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER, _MAX_REQUEST_BYTES)
        with suppress(OSError, h11.RemoteProtocolError):
            async with asyncio.timeout(_CONNECTION_SECONDS):
                while (request := http.next_event()) is h11.NEED_DATA:
                    http.receive_data(await reader.read(_MAX_REQUEST_BYTES))
                if not isinstance(request, h11.Request):
                    return
                status, body = await self._answer(request)
                headers = [*_HEADERS, ("Content-Length", str(len(body)))]
                head = h11.Response(status_code=status, headers=headers, reason=status.phrase)
                with closing(writer):
                    writer.write(http.send(head) + (b"" if request.method == b"HEAD" else body))
                await writer.wait_closed()

    async def _answer(self, request: h11.Request) -> tuple[HTTPStatus, bytes]:
        match request.target.partition(b"?")[0]:
            case b"/metrics":
                # Off the loop, which has calls to answer, and one at a time, as the exporter needs.
                return HTTPStatus.OK, await asyncio.wrap_future(
                    self._scrapes.submit(generate_latest)
                )
            case b"/healthz":
                # It asks nothing of PostgreSQL or a peer, whose outage a restart would not mend.
                return HTTPStatus.OK, b"alive\n"
            case b"/readyz" if self._is_ready():
                return HTTPStatus.OK, b"ready\n"
            case b"/readyz":
                return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
        return HTTPStatus.NOT_FOUND, b"there are /metrics, /healthz and /readyz\n"
