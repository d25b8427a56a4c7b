"""The pool, when a real PostgreSQL or another of its clients misbehaves."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from skerry.errors import UnavailableError
from skerry_store import audit
from skerry_store import database as database_module
from skerry_store.database import connect, open_database
from tests.support.database import given_database
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def url():
    with given_database() as url:
        yield url


async def end_its_session(database):
    """The event loop does not turn meanwhile, so the pool has yet to hear of it."""
    pid = (await database.row("SELECT pg_backend_pid() AS pid"))["pid"]
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not Path(f"/proc/{pid}").exists())


async def test_a_session_that_ends_is_an_outage_at_whatever_moment_the_pool_hears(url):
    reasons = set()
    async with open_database(url) as database:
        for turns in range(5):
            await end_its_session(database)
            for _ in range(turns):
                await asyncio.sleep(0)
            try:
                await database.rows("SELECT")
            except UnavailableError as error:
                reasons.add(error.reason)
    assert reasons == {"DATABASE_DOWN"}


async def test_a_replica_that_freezes_in_a_transaction_loses_its_locks(url, monkeypatch):
    monkeypatch.setattr(database_module, "SILENCE_SECONDS", 1)
    async with open_database(url) as frozen, open_database(url) as other:
        held = frozen.transaction()
        await audit.take_turn(await held.__aenter__())
        await asyncio.wait_for(audit.take_turn(other), 10)
        with pytest.raises(UnavailableError):
            await held.__aexit__(None, None, None)


async def test_a_server_that_takes_no_writes_is_an_outage_that_ends_when_it_does(url):
    operator, write = await connect(url, 10), "DELETE FROM open_calls"
    async with open_database(url) as database:
        await operator.execute("ALTER ROLE me SET default_transaction_read_only = on")
        try:
            with pytest.raises(UnavailableError):
                await database.rows(write)
        finally:
            await operator.execute("ALTER ROLE me RESET default_transaction_read_only")
            await operator.close()
        assert await database.rows(write) == []


async def test_a_cancelled_transaction_that_cannot_roll_back_stays_cancelled(url):
    has_begun = asyncio.Event()

    async def work(database):
        async with database.transaction():
            has_begun.set()
            await asyncio.Future()

    async with open_database(url) as database:
        task = asyncio.create_task(work(database))
        await has_begun.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_clean_up_after_a_cancellation_still_hears_of_an_outage(url):
    async def work(database):
        try:
            await asyncio.Future()
        finally:
            await database.rows("SELECT")

    async with open_database(url) as database:
        task = asyncio.create_task(work(database))
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(UnavailableError):
        await task
