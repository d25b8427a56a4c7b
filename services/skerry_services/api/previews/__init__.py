"""The listener for preview links: a reverse proxy for HTTP/1.1 and WebSockets.

Each link has a host of its own, which is no secret, and a token, which is. A browser trades the
token for a cookie on its first visit. `links` and `headers` decide, and `exchange` does the I/O.
All that is kept is in PostgreSQL, so any replica of the API serves any link.
"""

import asyncio

from skerry.errors import FailedPreconditionError
from skerry_common import public_tls
from skerry_common.settings import split_address
from skerry_common.tasks import in_background
from skerry_services.api.parts import Parts
from skerry_services.api.previews.exchange import Visitor
from skerry_services.api.previews.limits import MAX_VISITORS
from skerry_services.api.previews.links import Origins


async def start(parts: Parts) -> None:
    settings, resources = parts.service.settings, parts.service.resources
    origins = Origins.of(settings)
    visits: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(visits) >= MAX_VISITORS:
            writer.transport.abort()
            return
        visit = in_background(Visitor(parts, origins, reader, writer).serve())
        visits.add(visit)
        visit.add_done_callback(visits.discard)

    async def stop() -> None:
        server.close()
        for visit in visits:
            visit.cancel()
        if visits:
            await asyncio.wait(visits)

    context = public_tls.server_context(settings)
    try:
        server = await asyncio.start_server(
            accept, *split_address(settings.preview_address), ssl=context
        )
    except OSError:
        raise FailedPreconditionError(
            f"cannot listen on {settings.preview_address}; change preview_listen", "PORT_TAKEN"
        ) from None
    resources.push_async_callback(stop)
