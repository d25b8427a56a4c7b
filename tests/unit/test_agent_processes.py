"""The agent's table of commands, with real children of this process and no cgroups."""

import asyncio
import os
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry_dataplane.processes import parse_process
from skerry_guest import wiring
from skerry_guest.agent import accounts, spawn, table
from skerry_guest.agent.output import RETAINED_BYTES
from skerry_guest.agent.spawn import Command
from skerry_guest.agent.stdin import Stdin
from skerry_guest.protocol import Frame, ProtocolError, Refusal


@pytest.fixture
async def start(monkeypatch):
    # As root, which asks for no change of identity, whoever runs the tests.
    monkeypatch.setattr(accounts, "find", lambda _: accounts.Account("root", 0, 0))
    processes, loop = table.ProcessTable(Mock(entered=nullcontext)), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGCHLD, processes.reap)

    def start(id, line, **options):
        return processes.start(id, Command(shell=line, **options), {})

    start.table = processes
    yield start
    for process in list(processes):
        process.send_signal(signal.SIGKILL)
        await process.ended.wait()
    loop.remove_signal_handler(signal.SIGCHLD)


async def test_each_writer_has_its_own_offset():
    read_end, write_end = os.pipe()
    stdin = Stdin(write_end, is_terminal=False)
    for data, writer, offset in (
        (b"ab", "x", 0),
        (b"12", "y", 0),
        (b"bc", "x", 1),
        (b"12", "y", 0),
    ):
        await stdin.write(data, writer, offset, close=False)
    with pytest.raises(Refusal, match="past the 2 bytes"):
        await stdin.write(b"4", "y", 3, close=False)
    assert await stdin.write(b"", "x", None, close=True) == {"offset": 3, "closed": True}
    assert os.read(read_end, 100) == b"ab12c"
    os.close(read_end)


async def test_a_stalled_passive_reader_holds_nothing_back(start):
    process = start("a", f"head -c {2 * RETAINED_BYTES} /dev/zero", detached=True)
    frames = process.follow(0, is_passive=True)
    await anext(frames)
    await process.ended.wait()
    assert (await anext(frames)).header["offset"] >= RETAINED_BYTES
    await frames.aclose()


async def test_a_reader_that_comes_back_leaves_anothers_place_alone(start):
    process = start("a", "cat")
    readers = [process.follow(0), process.follow(0)]
    for step in (anext, lambda reader: reader.aclose()):
        for reader in readers:
            await step(reader)
    back = process.follow(0)
    await anext(back)
    assert len(process.output.cursors) == 2
    await back.aclose()
    process.detach()
    assert not process.output.cursors


async def test_running_commands_share_a_bound_on_their_output(start, monkeypatch):
    monkeypatch.setattr(table, "MAX_RUNNING_OUTPUT_BYTES", RETAINED_BYTES)
    line = f"head -c {RETAINED_BYTES} /dev/zero; exec cat"
    processes = [start(str(n), line, detached=True) for n in range(4)]
    for process in processes:
        frames = process.follow(0, is_passive=True)
        while process.output.end < RETAINED_BYTES:
            await anext(frames)
        await frames.aclose()
    assert 0 < sum(each.output.footprint_bytes for each in processes) <= RETAINED_BYTES


async def test_an_exit_status_outlasts_its_output_and_a_run_of_other_commands(start, monkeypatch):
    monkeypatch.setattr(table, "MAX_FINISHED", 2)
    monkeypatch.setattr(table, "MAX_FINISHED_OUTPUT_BYTES", 1500)
    for id in "abcde":
        await start(id, "head -c 1000 /dev/zero; exit 3", detached=id in "ab").ended.wait()
    kept = {each.id: (each.output.start, each.exit["code"]) for each in start.table}
    assert kept == {"a": (1000, 3), "b": (0, 3), "d": (1000, 3), "e": (0, 3)}


async def test_a_terminal_leaves_no_descriptor_behind(start):
    def ends():
        return {each for each in Path("/proc/self/fd").iterdir() if each.is_char_device()}

    before = ends()
    await start("a", "tty", terminal=[80, 24]).ended.wait()
    with pytest.raises(Refusal, match="working folder"):
        start("b", "tty", terminal=[80, 24], cwd="/nowhere")
    assert ends() <= before


@pytest.mark.parametrize(("login_shell", "name"), [(False, b"sh"), (True, b"-sh")])
async def test_busybox_is_the_shell_of_an_image_with_none(start, monkeypatch, login_shell, name):
    monkeypatch.setattr(accounts, "find", lambda _: accounts.Account("root", 0, 0, shell="/none"))
    monkeypatch.setattr(spawn, "_SHELLS", ("/none",))
    # Busybox becomes what it is called, which any shell can report.
    monkeypatch.setattr(wiring, "BUSYBOX", "/bin/sh")
    process = start("a", "echo $0", login_shell=login_shell)
    await process.stdin.write(b"echo $0\n", "", 0, close=True)
    assert b"".join([frame.payload async for frame in process.follow(0)]).split()[-1] == name


DESCRIBED = {
    **dict.fromkeys(("pid", "retained_offset", "output_bytes", "start_seconds"), 1),
    **dict.fromkeys(("name", "user", "cwd"), "\ud800"),
    "process": "prc-" + "a" * 20,
    "argv": ["a"],
    "terminal": [1, 1],
    "exit": None,
}
scalars = st.none() | st.integers() | st.floats() | st.text()
values = scalars | st.lists(scalars) | st.dictionaries(st.sampled_from(["code", "signal"]), scalars)


@given(st.sampled_from(list(DESCRIBED)), values)
def test_any_description_is_a_process_or_a_protocol_error(field, value):
    try:
        process = parse_process(Frame(DESCRIBED | {field: value}))
    except ProtocolError:
        return
    assert process.id == DESCRIBED["process"]
    assert process.start_time.ToDatetime().year >= 1970
