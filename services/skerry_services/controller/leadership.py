"""One controller leads, by holding a PostgreSQL advisory lock. Any other waits for it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import asyncpg

from skerry.errors import UnavailableError
from skerry_common.calling import START_SECONDS
from skerry_store.database import connect

_LOCK = 0x536B_6572_7279_02
_CHECK_SECONDS = 1
# PostgreSQL takes the lock from a leader that is frozen or cut off for so long.
_SILENCE_SECONDS = 15

_log = logging.getLogger(__name__)


class Lead:
    def __init__(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        self._connection = connection
        # By the monotonic clock. No other controller had taken over by then.
        self.confirmed_time = time.monotonic()

    async def watch(self) -> NoReturn:
        """Raises once the lock may have passed to another controller."""
        with suppress(
            OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError
        ):
            while True:
                asked_time = time.monotonic()
                await self._connection.execute("SELECT", timeout=_SILENCE_SECONDS)
                self.confirmed_time = asked_time
                await asyncio.sleep(_CHECK_SECONDS)
        raise UnavailableError("the controller lost its connection to PostgreSQL, and so its lead")


@asynccontextmanager
async def leading(url: str, on_standby: Callable[[], Awaitable[None]]) -> AsyncIterator[Lead]:
    connection = await connect(url, START_SECONDS)
    try:
        await connection.execute(f"SET idle_session_timeout = '{_SILENCE_SECONDS}s'")
        if not await connection.fetchval("SELECT pg_try_advisory_lock($1)", _LOCK):
            _log.warning("another controller is using this database; waiting for it to stop")
            await on_standby()
            await connection.execute("SELECT pg_advisory_lock($1)", _LOCK)
        yield Lead(connection)
    finally:
        connection.terminate()
