"""The wake call, between the data plane and the agent's own code, over a pair of sockets."""

import asyncio
import errno
import itertools
import socket
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from skerry_dataplane import agent
from skerry_guest.agent import server
from skerry_guest.protocol import Connection

SECOND = 10**9


class Guest:
    """A machine whose agent changes nothing, and whose node has a clock that only stalls move."""

    id = "sbx-a"

    def __init__(self):
        self.agent = server.Agent(None)
        self.chores, self.lags, self.stalls = [], [], iter(())
        self.answers = [self.agent._dispatch]
        self.now_ns = 0

    def set_clock(self, _, time_ns):
        self.now_ns += next(self.stalls, 0)
        self.lags.append(self.now_ns - time_ns)

    @asynccontextmanager
    async def connect(self):
        ends = [await asyncio.open_connection(sock=each) for each in socket.socketpair()]
        ours, theirs = (Connection(*streams) for streams in ends)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        answering = asyncio.create_task(answer(theirs))
        answering.add_done_callback(lambda _: theirs.close())
        try:
            yield ours
        finally:
            # Once the fixture's patches are gone, it would act on the machine that runs the tests.
            answering.cancel()
            ours.close()
            await asyncio.wait([answering])


@pytest.fixture
def guest(monkeypatch):
    guest = Guest()
    identity = SimpleNamespace(
        reseed=len,
        set_hostname=len,
        disk_bytes=lambda: 1 << 30,
        grow_root=lambda _: guest.chores.append("grow"),
    )
    monkeypatch.setattr(server, "identity", identity)
    monkeypatch.setattr(server.connections, "reset_outward", lambda: guest.chores.append("reset"))
    monkeypatch.setattr(
        server, "time", SimpleNamespace(CLOCK_REALTIME=0, clock_settime_ns=guest.set_clock)
    )
    clock = SimpleNamespace(time_ns=lambda: guest.now_ns, monotonic=lambda: guest.now_ns / SECOND)
    monkeypatch.setattr(agent, "time", clock)
    monkeypatch.setattr(agent, "growing_patience", lambda: itertools.repeat(None))
    return guest


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    ("stalls", "lags"),
    [([], [0]), ([2 * SECOND], [2 * SECOND, 0]), ([SECOND] * 99, [SECOND] * 3)],
    ids=["prompt", "stalled once", "always slow"],
)
async def test_a_time_that_came_late_is_sent_again_and_nothing_else_is(
    guest, is_warm, stalls, lags
):
    guest.stalls = iter(stalls)
    await agent.wake(guest, {"A": "b"}, 1 << 30, has_moved=True, is_warm=is_warm)
    assert guest.lags == lags
    assert (guest.chores, guest.agent._env) == (["reset", "grow"], {"A": "b"})


async def test_a_connection_that_is_dropped_without_a_word_is_found_out(guest):
    async def refuse_whatever_follows_the_request(connection):
        await connection.receive()
        await connection.receive()

    guest.answers.insert(0, refuse_whatever_follows_the_request)
    await asyncio.wait_for(agent.wake(guest, {}), 60)
    assert guest.lags == [0]


async def test_an_agent_that_is_slow_to_answer_is_asked_only_once(guest, monkeypatch):
    sent, send = [], Connection.send

    async def noting(self, header, payload=b""):
        sent.append(header)
        await send(self, header, payload)

    monkeypatch.setattr(Connection, "send", noting)
    monkeypatch.setattr(server.identity, "disk_bytes", lambda: sent.count({}))
    await asyncio.wait_for(agent.wake(guest, {}, grow_to_bytes=2), 60)
    assert (guest.chores, guest.lags) == (["grow"], [0])


async def test_a_vsock_that_a_snapshot_has_reset_is_a_peer_that_left():
    reset = OSError(errno.ENOTCONN, "Transport endpoint is not connected")
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    reader.set_exception(reset)
    with theirs, closing(Connection(reader, writer)) as connection:
        with pytest.raises(ConnectionError, match="not connected"):
            await connection.receive()
        with pytest.raises(ConnectionError, match="not connected"):
            await connection.send({})
