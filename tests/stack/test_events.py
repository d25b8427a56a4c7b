"""Lifecycle events, from the SDK, the CLI and HTTP."""

import json
import os
import signal
from contextlib import closing
from itertools import islice

import pytest

from skerry.errors import NotFoundError, OutOfRangeError
from skerry_common import ids
from skerry_store import events
from skerry_store.database import open_database
from tests.support import web
from tests.support.waiting import eventually


@pytest.fixture
async def database(stack):
    async with open_database(stack.database_url) as database:
        yield database


def latest(stack):
    return max((event.sequence for event in stack.client.events.list(limit=1)), default=0)


def test_a_sandboxs_whole_life_is_told_in_order(stack):
    http, before = web.Web(stack), latest(stack)
    with http.open("GET", "/v1/events:watch") as response:
        stream = (each for each in web.events(response) if "data" in each)
        assert next(stream)["data"]["kind"] == "KIND_WATCHING"
        sandbox = stack.client.create(name="watched")
        seen = list(islice((each for each in stream if each["data"]["sandbox"] == sandbox.id), 2))
    with stack.spawn("events", "watched", "--follow", "--json") as cli:
        try:
            printed = [json.loads(line) for line in islice(cli.stdout, 2)]
            sandbox.pause()
            printed.append(json.loads(cli.stdout.readline()))
            checkpoint = sandbox.checkpoint("kept", disk_only=True)
            stack.client.checkpoints.delete(checkpoint)
            os.kill(stack.vmm_pid(sandbox.id), signal.SIGKILL)
            eventually(lambda: sandbox.refresh().state == "failed")
            sandbox.delete()
            printed += [json.loads(line) for line in islice(cli.stdout, 5)]
        finally:
            cli.terminate()

    told = stack.client.events.list(sandbox=sandbox.id)
    assert [event.state or event.kind for event in told] == [
        *("creating", "running", "paused", "checkpoint_create", "checkpoint_delete"),
        *("failed", "deleting", "deleted"),
    ]
    assert [event.previous_state for event in told[:3]] == ["", "creating", "running"]
    assert (told[3].checkpoint, told[3].name, told[0].name) == (checkpoint.id, "kept", "watched")
    assert [bool(event.failure) for event in told[5:]] == [True, False, False]
    sequences = [event.sequence for event in told]
    assert [each["sequence"] for each in printed] == sequences
    with closing(stack.client.events.follow(sandbox=sandbox.id, after=before)) as following:
        assert list(islice(following, 8)) == told
    path = f"/v1/events:watch?sandbox={sandbox.id}"
    with http.open("GET", path, Last_Event_ID=seen[-1]["id"]) as response:
        seen += islice(web.events(response), 1, 7)
    assert [int(each["id"]) for each in seen] == sequences
    assert stack.ok("events", sandbox.id, "-n", "1").split()[2:4] == [sandbox.id, "deleted"]


async def test_an_event_that_commits_late_is_neither_missed_nor_repeated(stack, database):
    (project,) = await database.rows("SELECT project_id FROM api_keys LIMIT 1")
    sandbox_id = ids.new("sbx")
    insert = "INSERT INTO events (project_id, kind, sandbox, name) VALUES ($1, 'state', $2, $3)"

    async def record(through, name):
        await through.rows(insert, project["project_id"], sandbox_id, name)

    with closing(stack.client.events.follow(after=latest(stack))) as following:
        names = (event.name for event in following if event.sandbox == sandbox_id)
        async with database.transaction() as slow:
            await record(slow, "began first")
            await record(database, "committed first")
            assert next(names) == "committed first"
        assert next(names) == "began first"
        stack.kill("api")
        await record(database, "while the API was away")
        assert next(names) == "while the API was away"


async def test_a_watcher_is_told_when_its_events_have_expired(stack, database):
    log = stack.client.events
    stack.client.create().delete()
    last = latest(stack)
    await events.expire(database)
    assert len(log.list(limit=0)) >= 4
    await events.expire(database, kept=2)
    assert log.list(limit=0)[0].sequence >= last - 1
    with closing(log.follow(after=last - 2)) as following:
        assert next(following).sequence == last - 1
    for after, reason in ((last - 3, "EVENTS_EXPIRED"), (2**60, "OUT_OF_RANGE")):
        with pytest.raises(OutOfRangeError) as refusal:
            next(log.follow(after=after))
        assert refusal.value.reason == reason
    await events.expire(database, days=0)
    assert all(event.sequence > last for event in log.list())
    with pytest.raises(NotFoundError):
        next(log.follow(sandbox="absent"))
