"""The gateway's own plumbing, over loopback."""

import asyncio
import socket
import time

import h2.config
import h2.connection
import h2.events
import pytest
from hyperframe.frame import GoAwayFrame

from skerry_gateway import tunnel
from skerry_gateway.http import http2
from skerry_gateway.http.messages import Request, StaleLinkError
from skerry_gateway.share import Share
from skerry_gateway.streams import SocketStream


@pytest.fixture
async def pair():
    share = Share()

    def pair():
        with socket.create_server(("127.0.0.1", 0)) as server:
            near = socket.create_connection(server.getsockname())
            return SocketStream(near, share), SocketStream(server.accept()[0], share)

    yield pair
    share.end()


async def test_a_busy_sandbox_with_many_tasks_gets_no_more_of_the_loop_than_a_quiet_one():
    async def work(share, name, seconds):
        while steps.count("quiet") < 100:
            await share.turn()
            time.sleep(seconds)
            steps.append(name)
            await asyncio.sleep(0)

    steps, busy, quiet = [], Share(), Share()
    tasks = [busy.spawn(work(busy, "busy", 0.005)) for _ in range(20)]
    await asyncio.gather(quiet.spawn(work(quiet, "quiet", 0)), *tasks)
    # With plain turns for each task it would have had 2000.
    assert steps.count("busy") < 200


async def test_a_tunnel_works_when_every_pipe_is_taken(pair, monkeypatch):
    monkeypatch.setattr(tunnel, "_MAX_PIPES", 0)
    (client, guest), (upstream, server) = pair(), pair()
    joined, content = asyncio.create_task(tunnel.join(guest, upstream)), bytes(range(256)) * 9000

    async def send():
        await client.write(content)
        await client.write_eof()

    sending, received = asyncio.create_task(send()), b""
    while data := await server.read():
        received += data
    await server.write_eof()
    await asyncio.gather(sending, joined)
    assert received == content


async def test_a_response_outlasts_a_graceful_goaway_and_a_later_request_can_be_repeated(pair):
    async def fetch():
        async with link.exchange(Request(b"GET", b"/", [(b"Host", b"a.test")], b"")) as response:
            return response.status

    near, far = pair()
    link = http2.Link(near, b"https")
    server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    server.initiate_connection()
    fetches, requests = [asyncio.create_task(fetch()) for _ in range(2)], 0
    while requests < 2:
        happened = server.receive_data(await far.read())
        requests += sum(isinstance(event, h2.events.RequestReceived) for event in happened)
    await far.write(server.data_to_send() + GoAwayFrame(last_stream_id=1).serialize())
    with pytest.raises(StaleLinkError):
        await fetches[1]
    server.send_headers(1, [(":status", "200")], end_stream=True)
    await far.write(server.data_to_send())
    assert (await fetches[0], link.has_room) == (200, False)
