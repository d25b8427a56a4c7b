"""The SDK, the data plane's servicer and the agent's file calls, all in one process."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext, suppress
from types import SimpleNamespace

import grpc
import pytest

from skerry import errors
from skerry._transport import AsyncTransport, BlockingTransport
from skerry.config import Connection as Address
from skerry.files import AsyncFiles, Files
from skerry_common.interceptor import Interceptor
from skerry_dataplane import file_servicer
from skerry_guest.agent import files
from skerry_guest.agent.jobs import Jobs
from skerry_guest.protocol import Connection, Refusal


async def refusal(work):
    with pytest.raises(errors.SkerryError) as caught:
        await work
    return caught.value.reason


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


class NativeMachine:
    """Each connection is a socket pair, with the agent's calls at its other end."""

    id = "sbx-native"
    freezes = 0
    activity = SimpleNamespace(in_use=nullcontext)

    def __init__(self):
        self.jobs = Jobs(files._begin)
        self.calls = {name: getattr(self.jobs, call.__name__) for name, call in files.CALLS.items()}
        self.thawed = asyncio.Event()
        self.thawed.set()
        self._ours, self._tasks = set(), set()

    def check_alive(self):
        pass

    def cut_connections(self):
        for connection in self._ours:
            connection.abort()

    @asynccontextmanager
    async def connect(self):
        ours, theirs = [
            Connection(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()
        ]
        self._tasks.add(task := asyncio.create_task(self._answer(theirs)))
        task.add_done_callback(self._tasks.discard)
        self._ours.add(ours)
        try:
            yield ours
        finally:
            self._ours.discard(ours)
            ours.abort()

    async def _answer(self, connection):
        with suppress(ConnectionError):
            request = await connection.receive()
            try:
                await self.calls[request.header["call"]](request, connection)
            except Refusal as refusal:
                await connection.send({"error": refusal.reason, "message": str(refusal)})
        connection.close()


@asynccontextmanager
async def native_files():
    machine = NativeMachine()
    server = grpc.aio.server(interceptors=[Interceptor(None, returns_spans=False)])
    file_servicer.register(SimpleNamespace(get=lambda _: machine), server)
    address = Address(f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "key")
    await server.start()
    transport, blocking = AsyncTransport(address), BlockingTransport(address)
    try:
        yield SimpleNamespace(
            machine=machine,
            transport=transport,
            files=AsyncFiles(transport, machine.id),
            blocking=Files(AsyncFiles(blocking, machine.id)),
        )
    finally:
        await transport.close()
        await blocking.close()
        await server.stop(0)
