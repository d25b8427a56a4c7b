"""The public API over HTTP.

It is a client of the gRPC API, with its caller's key, and has no code for any one method. The
`(http)` option gives a method's route and says which field is its body. Its kind decides the rest:
one response is JSON, a stream of them is Server-Sent Events, and streams both ways are a WebSocket.
"""

import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError

from skerry.errors import FailedPreconditionError
from skerry_common.calling import dial
from skerry_services.api.http import bodies, handler, limits
from skerry_services.api.parts import Parts

_GRACE_SECONDS = 0.5

_log = logging.getLogger(__name__)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Otherwise anyone who can reach the port could fill the log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


_log.addFilter(_is_our_fault)


async def start(parts: Parts) -> None:
    resources, address = parts.service.resources, parts.service.settings.http_address
    channel = await resources.enter_async_context(dial(f"dns:///{parts.own_address}"))
    runner = web.AppRunner(
        handler.application(channel),
        logger=_log,
        access_log=None,
        # A caller that leaves ends its call, as one of gRPC's does.
        handler_cancellation=True,
        auto_decompress=False,
        read_bufsize=bodies.PIECE_BYTES,
        max_line_size=limits.MAX_URL_BYTES,
        max_field_size=limits.MAX_HEADER_BYTES,
        shutdown_timeout=_GRACE_SECONDS,
    )
    await runner.setup()
    resources.push_async_callback(runner.cleanup)
    host, _, port = address.rpartition(":")
    try:
        await web.TCPSite(runner, host.strip("[]"), int(port)).start()
    except OSError:
        raise FailedPreconditionError(f"cannot listen on {address}", "PORT_TAKEN") from None
