"""Listeners for HTTP."""

import logging
import ssl
from collections.abc import Mapping
from contextlib import AsyncExitStack

from aiohttp import web
from aiohttp.http import HttpProcessingError

from skerry._sockets import reset_on_close
from skerry.errors import FailedPreconditionError
from skerry_common import logs
from skerry_common.settings import split_address

PIECE_BYTES = 256 << 10
# Room for the longest path in a guest, with every byte of it percent-encoded, twice over.
MAX_URL_BYTES = 32_768
MAX_HEADER_BYTES = 8190
_GRACE_SECONDS = 0.5

_log = logging.getLogger(__name__)
# Otherwise anyone who can reach the port could fill the log.
logs.ignore(_log, HttpProcessingError, web.RequestPayloadError, ConnectionError)


async def serve(
    resources: AsyncExitStack,
    application: web.Application,
    addresses: Mapping[str, ssl.SSLContext | None],
) -> None:
    runner = web.AppRunner(
        application,
        logger=_log,
        access_log=None,
        # A caller that leaves ends its call, as one of gRPC's does.
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=PIECE_BYTES,
        max_line_size=MAX_URL_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        shutdown_timeout=_GRACE_SECONDS,
    )
    await runner.setup()
    resources.push_async_callback(runner.cleanup)
    for address, context in addresses.items():
        try:
            await web.TCPSite(runner, *split_address(address), ssl_context=context).start()
        except OSError:
            raise FailedPreconditionError(f"cannot listen on {address}", "PORT_TAKEN") from None


def reset(request: web.Request) -> None:
    """With a plain close, an HTTP/1.0 client would take what it has for the whole."""
    if transport := request.transport:
        reset_on_close(transport.get_extra_info("socket"))
        transport.abort()
