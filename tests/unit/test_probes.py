import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, closing, contextmanager, suppress

import httpx
import pytest

from skerry.errors import InvalidArgumentError
from skerry_common import probes, settings
from skerry_stack import topology
from tests.support.waiting import eventually
from tests.support.world import free_address

# It starts, and then stops, only as far as its standard input lets it.
SERVICE = """
import asyncio, sys
from skerry_common import serving

async def main(service):
    await asyncio.to_thread(sys.stdin.readline)
    service.resources.push_async_callback(asyncio.to_thread, sys.stdin.readline)
    await service.ready()
    print(*sys.modules, flush=True)

serving.run("api", main)
"""


@contextmanager
def service(**env):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    argv = [sys.executable, "-c", SERVICE]
    with subprocess.Popen(argv, env=os.environ | env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_service_is_alive_throughout_and_ready_only_between_its_start_and_its_stop():
    address = free_address()
    with (
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
        service(SKERRY_METRICS_LISTEN=address) as process,
    ):

        def state():
            with suppress(httpx.TransportError):
                lines = client.get("/metrics").text.splitlines()
                (gauge,) = (line for line in lines if line.startswith("skerry_service_ready"))
                statuses = [client.get(path).status_code for path in ("/healthz", "/readyz")]
                return (*statuses, float(gauge.split()[1]))

        assert eventually(state) == (200, 503, 0)
        print(file=process.stdin, flush=True)
        process.stdout.readline()
        assert state() == (200, 200, 1)
        with service(SKERRY_METRICS_LISTEN=address) as second:
            assert f"cannot listen on {address}" in second.stderr.read()
        process.send_signal(signal.SIGTERM)
        eventually(lambda: state() == (200, 503, 0))
        print(file=process.stdin, flush=True)
        assert process.wait() == 0


def test_with_metrics_off_none_of_their_machinery_is_loaded():
    with service() as process:
        print(file=process.stdin, flush=True)
        loaded = set(process.stdout.readline().split())
    assert "skerry_common.metrics" in loaded
    assert not loaded & {"h11", "prometheus_client", "opentelemetry.sdk.metrics"}


def test_every_service_has_a_port_and_they_must_all_exist(monkeypatch, tmp_path):
    assert set(settings.SERVICES) == {role.name for role in (*topology.CONTROL, *topology.NODE)}
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path))
    monkeypatch.setenv("SKERRY_METRICS_LISTEN", "[::1]:65526")
    assert settings.load().metrics_address("gateway") == "[::1]:65535"
    monkeypatch.setenv("SKERRY_METRICS_LISTEN", "[::1]:65527")
    with pytest.raises(InvalidArgumentError, match="need 10 ports"):
        settings.load()


async def test_idle_connections_and_bad_requests_fail_no_probe_and_fill_no_log(caplog):
    address = free_address()

    async def answer_to(request):
        reader, writer = await asyncio.open_connection(*settings.split_address(address))
        with closing(writer):
            writer.write(request)
            writer.write_eof()
            return await reader.read()

    async with AsyncExitStack() as resources:
        await probes.start(resources, address, lambda: True)
        idle = []
        for _ in range(probes.MAX_CONNECTIONS + 1):
            reader, writer = await asyncio.open_connection(*settings.split_address(address))
            resources.callback(writer.close)
            idle.append(reader)
        assert await idle[0].read() == b""
        for nonsense in (b"", b"GET /", b"\x16\x03\x01\x02\x00", b"GET /" + b"x" * 17_000):
            assert await answer_to(nonsense) == b""
        assert (await answer_to(b"GET /readyz?verbose HTTP/1.0\r\n\r\n")).endswith(b"\nready\n")
        head = await answer_to(b"HEAD /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
        assert (head.split()[1], head[-4:]) == (b"200", b"\r\n\r\n")
        assert (await answer_to(b"GET / HTTP/1.0\r\n\r\n")).split()[1] == b"404"
    assert caplog.text == ""
