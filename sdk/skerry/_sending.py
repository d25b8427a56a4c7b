"""Streams of requests on an event loop, for the client and for the API's relay."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc


async def send(call: Any, request: bytes) -> bool:
    """Returns False if the call has ended. Whoever reads it learns why."""
    with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError):
        await call.wait_for_connection()
        if not call.done():
            # If the server ends the call meanwhile, `call.write` replaces its error with INTERNAL.
            await call._cython_call.send_serialized_message(request)
            return True
    return False


async def send_all(
    call: Any, requests: AsyncIterator[bytes], failures: list[BaseException]
) -> None:
    """What `requests` raises is added to `failures`, and the call is cancelled, not ended."""
    try:
        async for request in requests:
            if not await send(call, request):
                return
    except Exception as error:
        failures.append(error)
        call.cancel()
        return
    with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError):
        await call.wait_for_connection()
        await call.done_writing()
