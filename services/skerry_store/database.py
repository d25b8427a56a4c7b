"""Connections to PostgreSQL, with its outages turned into errors that a caller can act on."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import asyncpg
from asyncpg.connect_utils import SessionAttribute
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from skerry.errors import FailedPreconditionError, UnavailableError, from_parts, printable
from skerry_store.migrate import migrate

# PostgreSQL takes its locks from a process that is frozen or cut off for so long.
SILENCE_SECONDS = 15

_POOL_SIZE = 10
_TIMEOUT_SECONDS = 30
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InterfaceError,
    # What an idle connection raises once the server has told it that it is shutting down, and a
    # new one if the server takes no writes.
    asyncpg.InternalClientError,
)


class Database:
    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool

    async def rows(self, query: str, *arguments: object) -> list[dict[str, Any]]:
        with self._explaining_failures():
            async with self._pool.acquire(timeout=_TIMEOUT_SECONDS) as connection:
                return [dict(row) for row in await connection.fetch(query, *arguments)]

    async def row(self, query: str, *arguments: object) -> dict[str, Any] | None:
        return next(iter(await self.rows(query, *arguments)), None)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Database"]:
        """What is done through the database that this yields happens whole or not at all."""
        with self._explaining_failures():
            async with (
                self._pool.acquire(timeout=_TIMEOUT_SECONDS) as connection,
                connection.transaction(),
            ):
                yield _Transaction(connection)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        with _keeping_cancellation(), _explaining_outages(), _explaining_refusals():
            try:
                yield
            except Exception:
                # A query that is under way as its service stops can fail in any way inside asyncpg.
                if self._pool.is_closing():
                    raise ConnectionAbortedError("the service is stopping") from None
                raise


class _Transaction(Database):
    def __init__(self, connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]") -> None:
        self._connection = connection

    async def rows(self, query: str, *arguments: object) -> list[dict[str, Any]]:
        return [dict(row) for row in await self._connection.fetch(query, *arguments)]


@asynccontextmanager
async def open_database(url: str, patience_seconds: float = 30) -> AsyncIterator[Database]:
    """Waits for the server, and brings the schema up to date."""
    connection = await connect(url, patience_seconds)
    try:
        await migrate(connection)
    finally:
        await connection.close()
    pool = await asyncpg.create_pool(
        url,
        # With a floor, the pool would log a traceback for every reconnect that an outage fails.
        min_size=0,
        max_inactive_connection_lifetime=0,
        max_size=_POOL_SIZE,
        command_timeout=_TIMEOUT_SECONDS,
        # After a failover the name may lead to a standby for a while, and the pool would keep that.
        target_session_attrs=SessionAttribute.read_write,
        init=_prepare,
        reset=_leave_as_is,
    )
    try:
        yield Database(pool)
    finally:
        pool.terminate()


async def connect(url: str, patience_seconds: float) -> "asyncpg.Connection[asyncpg.Record]":
    async def attempt() -> "asyncpg.Connection[asyncpg.Record]":
        try:
            with _explaining_outages():
                return await asyncpg.connect(url, timeout=10)
        except (ValueError, asyncpg.PostgresError) as error:
            # The URL may hold a password, and a parser's complaint may quote it.
            cause = "it is malformed" if isinstance(error, ValueError) else printable(str(error))
            raise FailedPreconditionError(
                f"database_url does not work ({cause}); correct the setting"
            ) from None

    return await AsyncRetrying(
        retry=retry_if_exception_type(UnavailableError),
        stop=stop_after_delay(patience_seconds),
        wait=wait_fixed(0.05),
        reraise=True,
    )(attempt)


@contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """A rollback's failure would take its place, and a loop that rides out outages would go on."""
    task = asyncio.current_task()
    earlier = task.cancelling() if task else 0
    try:
        yield
    except Exception:
        if task and task.cancelling() > earlier:
            raise asyncio.CancelledError from None
        raise


@contextmanager
def _explaining_outages() -> Iterator[None]:
    try:
        yield
    except _OUTAGES as error:
        # asyncpg counts a bad argument among its interface errors.
        if isinstance(error, ValueError):
            raise
        cause = printable(str(error), 200) or type(error).__name__
        raise UnavailableError(
            f"PostgreSQL is not answering ({cause}); check that it runs, and database_url if set",
            "DATABASE_DOWN",
        ) from None


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    """A trigger's exception has a gRPC code as its detail, and a reason as its hint."""
    try:
        yield
    except asyncpg.RaiseError as error:
        fields = error.as_dict()
        raise from_parts(fields["detail"], fields["hint"], fields["message"]) from None


async def _prepare(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    await connection.set_type_codec(
        "jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
    )
    await connection.execute(f"SET idle_in_transaction_session_timeout = '{SILENCE_SECONDS}s'")


async def _leave_as_is(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    """No query here changes its session, so the pool's reset would be a wasted round trip."""
