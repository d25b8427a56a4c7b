"""What `metrics_listen` serves: `/metrics` for Prometheus, and `/healthz` and `/readyz`."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

from aiohttp import web
from prometheus_client import generate_latest

from skerry_common.web import serve

_TEXT_FORMAT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


async def start(resources: AsyncExitStack, address: str, is_ready: Callable[[], bool]) -> None:
    # Off the loop, which has calls to answer, and one at a time, as the exporter needs.
    scrapes = resources.enter_context(ThreadPoolExecutor(1))

    async def metrics(request: web.Request) -> web.Response:
        body = await asyncio.get_running_loop().run_in_executor(scrapes, generate_latest)
        return web.Response(body=body, headers=_TEXT_FORMAT)

    async def alive(request: web.Request) -> web.Response:
        """It asks nothing of PostgreSQL or a peer, whose outage a restart would not mend."""
        return web.Response(text="alive\n")

    async def ready(request: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="not ready\n", status=503)

    application = web.Application()
    application.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", alive), web.get("/readyz", ready)]
    )
    await serve(resources, application, {address: None})
