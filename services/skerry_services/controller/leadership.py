"""One controller leads, by holding a PostgreSQL advisory lock. Any other waits for it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import asyncpg

from skerry.errors import UnavailableError
from skerry_common.calling import START_SECONDS
from skerry_store.database import connect

_LOCK = 0x536B_6572_7279_02
_CHECK_SECONDS = 2
_SILENCE_SECONDS = 20

_log = logging.getLogger(__name__)


@asynccontextmanager
async def leading(url: str) -> AsyncIterator[Callable[[], Awaitable[NoReturn]]]:
    """Yields a watch that raises once the lock may have passed to another controller."""
    connection = await connect(url, START_SECONDS)

    async def watch() -> NoReturn:
        with suppress(
            OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError
        ):
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                await connection.execute("SELECT", timeout=_SILENCE_SECONDS)
        raise UnavailableError("the controller lost its connection to PostgreSQL, and so its lead")

    try:
        if not await connection.fetchval("SELECT pg_try_advisory_lock($1)", _LOCK):
            _log.warning("another controller is using this database; waiting for it to stop")
            await connection.execute("SELECT pg_advisory_lock($1)", _LOCK)
        yield watch
    finally:
        connection.terminate()
