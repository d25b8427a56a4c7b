import subprocess
import sys

import pytest

from skerry_common import logs

# A service that fails while a stream is open. That stream's clean-up can end so many turns of the
# loop before the service does.
SERVICE = """
import asyncio, sys
import grpc
from skerry.errors import UnavailableError
from skerry_common import serving
from tests.support.world import free_address

async def main(service):
    global call
    tidied, address = asyncio.Event(), free_address()

    async def stream(request, context):
        try:
            yield b""
            await asyncio.Future()
        finally:
            await tidied.wait()

    async def let_it_end():
        tidied.set()
        for _ in range(int(sys.argv[1])):
            await asyncio.sleep(0)

    service.resources.push_async_callback(let_it_end)
    methods = {"Stream": grpc.unary_stream_rpc_method_handler(stream)}
    handlers = [grpc.method_handlers_generic_handler("Test", methods)]
    register = lambda server: server.add_generic_rpc_handlers(handlers)
    await service.listen_publicly(address, register, None)
    channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
    call = channel.unary_stream("/Test/Stream")(b"")
    await call.read()
    raise UnavailableError("the cause")

serving.run("test", main)
"""

# A service that fails, and leaves behind something that never ends.
STUCK_SERVICE = """
import asyncio, contextlib, sys, threading
from skerry.errors import UnavailableError
from skerry_common import serving, tasks

async def task():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1)

async def thread():
    await asyncio.to_thread(threading.Event().wait)

async def main(service):
    tasks.in_background(globals()[sys.argv[1]]())
    await asyncio.sleep(0.1)
    raise UnavailableError("the cause")

serving._EXIT_SECONDS = 0.1
serving.run("test", main)
"""


@pytest.mark.parametrize("turns", ["0", "1", "2"])
def test_a_service_that_stops_with_a_call_open_logs_only_the_cause(pytestconfig, turns):
    argv = [sys.executable, "-c", SERVICE, turns]
    log = subprocess.run(argv, cwd=pytestconfig.rootpath, capture_output=True, text=True).stderr
    assert "Traceback" not in log
    assert "the cause" in [logs.words_of(line) for line in log.splitlines()]


@pytest.mark.parametrize("stuck", ["task", "thread"])
def test_a_service_that_cannot_finish_stopping_ends_and_logs_the_cause(stuck):
    argv = [sys.executable, "-c", STUCK_SERVICE, stuck]
    ended = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    last_words = logs.words_of(ended.stderr.splitlines()[-1])
    assert last_words == "the stop took too long, and was forced. Its cause: the cause"
