"""The agent's calls about commands."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress

from skerry_guest.agent.process import Process
from skerry_guest.agent.spawn import Command
from skerry_guest.agent.table import ProcessTable
from skerry_guest.protocol import HEARTBEAT_SECONDS, Call, Connection, Frame


class Commands:
    def __init__(self, processes: ProcessTable, sandbox_env: Callable[[], dict[str, str]]) -> None:
        self._processes = processes
        self._sandbox_env = sandbox_env
        self._tasks: set[asyncio.Task[object]] = set()
        self.calls: dict[str, Call] = {
            "run": self._run,
            "start": self._start,
            "describe": self._describe,
            "processes": self._list,
            "wait": self._wait,
            "attach": self._attach,
            "write": self._write,
            "signal": self._signal,
            "resize": self._resize,
        }

    async def _run(self, request: Frame, connection: Connection) -> None:
        self._start_once(request)
        await self._attach(request, connection)

    async def _start(self, request: Frame, connection: Connection) -> None:
        self._start_once(request)
        # Its input is written, and perhaps closed, before it is described.
        await asyncio.sleep(0)
        await self._describe(request, connection)

    async def _describe(self, request: Frame, connection: Connection) -> None:
        await connection.send(self._named_in(request).describe())

    async def _list(self, request: Frame, connection: Connection) -> None:
        after, show_ended = request.header["after"], request.header["show_ended"]
        found = [
            process
            for process in self._processes
            if process.is_listed
            and process.sequence > after
            and (show_ended or process.exit is None)
        ]
        for process in found[: request.header["limit"]]:
            await connection.send(process.describe())
        await connection.send({})

    async def _wait(self, request: Frame, connection: Connection) -> None:
        """Answers at once, and again in a heartbeat's time at the latest."""
        process = self._named_in(request)
        if request.header["detach"]:
            process.detach()
        await connection.send(process.describe())
        with suppress(TimeoutError):
            async with asyncio.timeout(min(request.header["seconds"], HEARTBEAT_SECONDS)):
                await process.ended.wait()
        await connection.send(process.describe())

    async def _attach(self, request: Frame, connection: Connection) -> None:
        # Without this, a reader that left a silent process would never be noticed.
        await _while_connected(connection, self._relay(request, connection))

    async def _relay(self, request: Frame, connection: Connection) -> None:
        offset, is_passive = request.header["offset"], request.header.get("passive", False)
        async with aclosing(self._named_in(request).follow(offset, is_passive)) as frames:
            async for frame in frames:
                await connection.send(frame.header, frame.payload)

    async def _write(self, request: Frame, connection: Connection) -> None:
        # Or each write that was given up would stay in memory until the process read it.
        await _while_connected(connection, self._feed(request, connection))

    async def _feed(self, request: Frame, connection: Connection) -> None:
        how = (request.header[name] for name in ("writer", "offset", "close"))
        await connection.send(await self._named_in(request).stdin.write(request.payload, *how))

    async def _signal(self, request: Frame, connection: Connection) -> None:
        self._named_in(request).send_signal(request.header["signal"])
        await connection.send({})

    async def _resize(self, request: Frame, connection: Connection) -> None:
        self._named_in(request).resize(*request.header["terminal"])
        await connection.send({})

    def _named_in(self, request: Frame) -> Process:
        return self._processes.get(request.header["process"])

    def _start_once(self, request: Frame) -> None:
        id = request.header["process"]
        if id not in self._processes:
            command = Command(**request.header["command"])
            process = self._processes.start(id, command, self._sandbox_env())
            close = not request.header["keep_stdin_open"]
            task = asyncio.create_task(process.stdin.write(request.payload, "", 0, close))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


async def _while_connected(connection: Connection, work: Coroutine[None, None, None]) -> None:
    departure = asyncio.create_task(connection.peer_left())
    working = asyncio.create_task(work)
    await asyncio.wait((working, departure), return_when=asyncio.FIRST_COMPLETED)
    departure.cancel()
    if not working.cancel():
        working.result()
