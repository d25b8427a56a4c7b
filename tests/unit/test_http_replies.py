"""What a real stack is too slow or too well-behaved to show, against a scripted gRPC server."""

import asyncio

import grpc
import pytest
from aiohttp.test_utils import TestClient, TestServer

from skerry.v1.process_pb2 import ProcessEvent
from skerry_services.api.http import handler, limits

ATTACH = "/v1/sandboxes/s/processes/p:attach"


@pytest.fixture
def script():
    """What the server is to send. None ends its stream."""
    return asyncio.Queue()


@pytest.fixture
async def client(script):
    async def attach(request, context):
        while event := await script.get():
            yield event.SerializeToString()

    methods = {"AttachProcess": grpc.unary_stream_rpc_method_handler(attach)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("skerry.v1.ProcessService", methods)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    options = [("grpc.enable_http_proxy", 0)]
    async with (
        grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel,
        TestClient(TestServer(handler.application(channel))) as client,
    ):
        yield client
    await server.stop(None)


async def test_a_silent_stream_begins_and_is_kept_alive(client, script, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    response = await client.get(ATTACH)
    assert await response.content.readline() == b": keep-alive\n"
    script.put_nowait(ProcessEvent(stdout=b"\r\n\nevent: end\n"))
    script.put_nowait(None)
    lines = (await response.read()).splitlines()
    fields = [line.partition(b":")[0] for line in lines if line and line != b": keep-alive"]
    assert fields == [b"id", b"data", b"event", b"id", b"data"]


async def test_plain_text_reports_a_gap(client, script):
    for event in (ProcessEvent(stdout=b"a"), ProcessEvent(stdout=b"b", lost_bytes=9), None):
        script.put_nowait(event)
    response = await client.get(ATTACH, headers={"Accept": "text/plain"})
    assert (await response.text()).splitlines()[:3] == ["a", '{"lost_bytes": 9}', "b"]


async def test_a_body_that_never_comes_is_refused(client, monkeypatch):
    monkeypatch.setattr(limits, "JSON_SECONDS", 0.01)
    reader, writer = await asyncio.open_connection(client.host, client.port)
    writer.write(b"POST /v1/sandboxes HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()
