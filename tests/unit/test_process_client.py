"""The SDK, the data plane's servicer and the agent's commands, all in one process."""

import asyncio
import io
import os
import signal
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest

import skerry.process
from skerry import errors
from skerry._transport import AsyncTransport, BlockingTransport, drive
from skerry.config import Connection as Address
from skerry.process import AsyncProcess, Process
from skerry.processes import AsyncProcesses, run_request
from skerry_common.interceptor import Interceptor
from skerry_dataplane import process_servicer, processes
from skerry_guest.agent import accounts
from skerry_guest.agent.commands import Commands
from skerry_guest.agent.table import ProcessTable
from tests.support.native_files import NativeMachine

FLOOD_BYTES = 40 << 20
FLOOD = f"printf x; head -c {FLOOD_BYTES - 1} /dev/zero"


@pytest.fixture
async def native(monkeypatch):
    monkeypatch.setattr(accounts, "find", lambda _: accounts.Account("root", 0, 0))
    table, loop = ProcessTable(Mock(entered=nullcontext)), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, table.reap)
    machine = NativeMachine()
    machine.calls.update(Commands(table, dict).calls)
    server = grpc.aio.server(interceptors=[Interceptor(None, returns_spans=False)])
    process_servicer.register(SimpleNamespace(get=lambda _: machine), server)
    address = Address(f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "key")
    await server.start()
    transport, blocking = AsyncTransport(address), BlockingTransport(address)

    async def start(line, transport=transport, **options):
        request = run_request(machine.id, line, None, None, None, None, **options)
        request.keep_stdin_open = True
        return await AsyncProcess.start(transport, request)

    yield SimpleNamespace(
        start=start,
        machine=machine,
        table=table,
        blocking=blocking,
        processes=AsyncProcesses(transport, machine.id),
    )
    for process in list(table):
        process.send_signal(signal.SIGKILL)
        await process.ended.wait()
    await transport.close()
    await blocking.close()
    await server.stop(0)
    loop.remove_signal_handler(signal.SIGCHLD)


@pytest.fixture
async def stuck(native):
    """A `cat` that reads nothing until it is told to, and the agent's writes that wait for it."""
    process, writes = await native.start("kill -STOP $$; exec cat"), []
    await asyncio.to_thread(os.waitid, os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
    stdin = native.table.get(process.id).stdin
    write = stdin.write

    async def watched(*arguments):
        writes.append(asyncio.current_task())
        return await write(*arguments)

    async def next_write():
        async with asyncio.timeout(30):
            while not writes:
                await asyncio.sleep(0.01)
        return writes.pop()

    stdin.write = watched
    return process, next_write


async def test_writes_that_overlap_all_arrive(native):
    process, words = await native.start("cat"), ["first", "second!", "3"]
    for _ in range(2):
        assert all(await asyncio.gather(*(process.write(f"{word}\n") for word in words)))
    assert sorted((await process.communicate("")).stdout.split()) == sorted(words * 2)


async def test_cancelled_writes_leave_the_agent_and_the_next_one_arrives(stuck):
    process, next_write = stuck
    for _ in range(3):
        writing = asyncio.create_task(process.write(bytes(1 << 20)))
        in_agent = await next_write()
        writing.cancel()
        await asyncio.wait([in_agent], timeout=30)
        assert in_agent.cancelled()
    await process.signal(signal.SIGCONT)
    assert (await process.communicate("important")).stdout.lstrip("\0") == "important"


async def test_a_write_that_is_cut_half_way_is_made_once(native, stuck):
    (process, next_write), data = stuck, os.urandom(1 << 20)
    result = asyncio.create_task(process.communicate(data))
    in_agent = await next_write()
    native.machine.cut_connections()
    await asyncio.wait([in_agent], timeout=30)
    await process.signal(signal.SIGCONT)
    assert (await result).stdout_bytes == data


async def test_input_is_bytes_or_text_in_any_container(native):
    for stdin in (memoryview(b"\3\2"), io.StringIO("\3\2"), [b"\3", "\2"]):
        assert (await (await native.start("cat")).communicate(stdin)).stdout_bytes == b"\3\2"
    with pytest.raises(errors.InvalidArgumentError, match="not int"):
        await (await native.start("cat")).communicate([3, 2])


@pytest.mark.parametrize("is_blocking", [True, False])
async def test_input_from_a_pipe_is_passed_on_as_it_comes(native, is_blocking):
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, is_blocking)
    process, echoes = await native.start("cat"), asyncio.Queue()
    with os.fdopen(read_end, "rb") as source:
        with os.fdopen(write_end, "wb", buffering=0) as sink:
            result = asyncio.create_task(process.communicate(source, on_stdout=echoes.put_nowait))
            for word in (b"one", b"two"):
                sink.write(word)
                assert await asyncio.wait_for(echoes.get(), 10) == word
        assert (await result).exit_code == 0


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(skerry.process, "_STALLED_SECONDS", 3600)
    monkeypatch.setattr(skerry.process, "_LOOK_SECONDS", 0.01)


@pytest.mark.parametrize("in_another_task", [False, True])
async def test_waiting_ends_after_a_loop_over_the_output_was_left(native, patient, in_another_task):
    process = await native.start(FLOOD)
    async for _ in process.output():
        break
    waiting = process.wait(20)
    assert await (asyncio.create_task(waiting) if in_another_task else waiting)


async def test_waiting_ends_while_the_caller_holds_an_iterator(native, patient):
    def use():
        process = Process(drive(native.start(FLOOD, native.blocking)))
        pieces = process.output(on_gap=lambda _: None)
        next(pieces)
        assert process.wait(20)
        assert list(pieces)
        return process.offset

    assert await asyncio.to_thread(use) == FLOOD_BYTES


async def test_waiting_ends_when_a_reader_elsewhere_has_stalled(native, patient, monkeypatch):
    process = await native.start(FLOOD)
    pieces = process.output()
    await anext(pieces)
    monkeypatch.setattr(skerry.process, "_STALLED_SECONDS", 0.1)
    assert await asyncio.create_task(process.wait(20))
    await pieces.aclose()


async def test_waiting_takes_nothing_from_a_slow_reader(native, patient):
    process, size = await native.start(FLOOD), 0
    async for piece in process.output():
        if not size:
            assert await process.wait(0) is None
            assert await asyncio.create_task(process.wait(0.1)) is None
        size += len(piece.data)
    assert (size, (await process.info()).detached) == (FLOOD_BYTES, False)


@pytest.mark.parametrize(
    ("step", "length", "fault"), [(1, 1, "too long"), (0, 1, "backwards"), (1, 40_000, "long")]
)
async def test_a_guest_cannot_make_a_listing_endless(native, monkeypatch, step, length, fault):
    described, pages = native.table.get((await native.start("cat")).id).describe(), []

    async def endless(request, connection):
        pages.append(request)
        for n in range(1, 10_000):
            sequence = request.header["after"] + n * step
            await connection.send(described | {"sequence": sequence, "cwd": "/" * length})

    monkeypatch.setattr(processes, "MAX_LISTED", 250)
    native.machine.calls["processes"] = endless
    with pytest.raises(errors.AbortedError, match=fault):
        await native.processes.list()
    assert len(pages) == (3 if fault == "too long" else 1)


async def test_a_listing_spans_pages_and_has_room_for_the_largest_command(native, monkeypatch):
    monkeypatch.setattr(skerry.limits, "DEFAULT_PAGE_SIZE", 2)
    started = [await native.start("cat #" + "\U0001f600" * 5000) for _ in range(5)]
    assert [each.id for each in await native.processes.list()] == [each.id for each in started]
