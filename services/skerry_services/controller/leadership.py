"""One controller leads, by holding a PostgreSQL advisory lock. Any other waits for it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NoReturn

import asyncpg

from skerry.errors import UnavailableError
from skerry_common.calling import START_SECONDS
from skerry_store.database import SILENCE_SECONDS, connect

_LOCK = 0x536B_6572_7279_02
_CHECK_SECONDS = 1
_STANDBY_SECONDS = 0.25

_log = logging.getLogger(__name__)


class Lead:
    def __init__(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        self._connection = connection
        # By the monotonic clock. No other controller had taken over by then.
        self.confirmed_time = time.monotonic()

    @property
    def is_certain(self) -> bool:
        return time.monotonic() - self.confirmed_time < SILENCE_SECONDS

    async def watch(self) -> NoReturn:
        """Raises once the lock may have passed to another controller."""
        with _losing_the_connection():
            while True:
                asked_time = time.monotonic()
                await self._connection.execute("SELECT", timeout=SILENCE_SECONDS)
                self.confirmed_time = asked_time
                await asyncio.sleep(_CHECK_SECONDS)


@asynccontextmanager
async def leading(url: str, on_standby: Callable[[], Awaitable[None]]) -> AsyncIterator[Lead]:
    connection = await connect(url, START_SECONDS)
    try:
        with _losing_the_connection():
            await connection.execute(f"SET idle_session_timeout = '{SILENCE_SECONDS}s'")
            if not await connection.fetchval("SELECT pg_try_advisory_lock($1)", _LOCK):
                _log.info("another controller leads; this one stands by")
                await on_standby()
                await _wait_for_lock(connection)
        yield Lead(connection)
    finally:
        connection.terminate()


async def _wait_for_lock(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    """One long wait would hold up the server's vacuum, and not notice if that vanished."""
    while True:
        await asyncio.sleep(_STANDBY_SECONDS)
        query = "SELECT pg_try_advisory_lock($1)"
        if await connection.fetchval(query, _LOCK, timeout=SILENCE_SECONDS):
            return


@contextmanager
def _losing_the_connection() -> Iterator[None]:
    try:
        yield
    except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError):
        raise UnavailableError(
            "the controller lost its connection to PostgreSQL, and with it any lead"
        ) from None
