"""Whatever an agent answers, its caller gets a message that can be shown, or a clear error."""

import asyncio
import json
import os
import socket
import struct
import tempfile
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from skerry import errors
from skerry._unpacking import Unpacker
from skerry.file_info import Copied, FileEvent, FileInfo
from skerry.v1 import file_pb2 as pb
from skerry_dataplane import agent, metrics, port_servicer, processes
from skerry_dataplane.calls import explaining
from skerry_dataplane.console import Console
from skerry_dataplane.file_servicer import FileServicer
from skerry_dataplane.joining import joined
from skerry_dataplane.vmm.driver import Shape
from skerry_dataplane.vmm.firecracker import Firecracker
from skerry_guest.protocol import Connection, ProtocolError
from skerry_services.e2b.control import volume_files
from skerry_services.e2b.envd import filesystem, watches
from skerry_services.e2b.envd import processes as envd
from tests.support.fuzzing import fuzzed

ID = "prc-" + "a" * 20
PROCESS = {
    "process": ID,
    "name": "web",
    "pid": 7,
    "argv": ["sh", "-c"],
    "env": ["A=b"],
    "user": "u",
    "cwd": "/",
    "retained_offset": 0,
    "output_bytes": 3,
    "start_seconds": 9,
    "sequence": 1,
    "terminal": [80, 24],
    "exit": {"code": 1, "signal": 9, "timed_out": False},
}
FILE = {
    "path": "/a",
    "type": "symlink",
    "mode": 420,
    "target": "b",
    "size": 3,
    "uid": 1,
    "gid": 1,
    "owner": "u",
    "group": "g",
    "modified_ns": 1,
    "accessed_ns": 2,
    "changed_ns": 3,
    "resolved_path": "/b",
    "resolved_type": "file",
    "attributes": {"e2b.k": "v"},
}
EVENT = {"kind": "moved", "path": "/a/b", "old_path": "/a/c", "is_folder": False}


def line(header, items=None, data=b""):
    """A frame as text, so that a mutation need not keep any lengths true."""
    listed = b"" if items is None else json.dumps(items).encode()
    return b"%b\t%b\t%b\n" % (json.dumps(header).encode(), listed, data)


def framed(lines):
    for each in lines.removesuffix(b"\n").split(b"\n"):
        header, items, data, *_ = *each.split(b"\t"), b"", b""
        header = header.replace(b'"split": 0', b'"split": %d' % len(items))
        yield struct.pack(">II", len(header), len(items + data)) + header + items + data


async def nothing(*_):
    pass


def connection_with(data):
    reader = asyncio.StreamReader()
    reader.feed_data(data)
    reader.feed_eof()
    transport = SimpleNamespace(abort=lambda: None)
    writer = SimpleNamespace(write=len, drain=nothing, transport=transport)
    return Connection(reader, writer, max_header_bytes=1 << 16)


class Scripted:
    """A machine that says all of this on its first connection, and has ended by the second."""

    id, freezes, shape = "sbx-a", 0, Shape(1, 256)
    activity = SimpleNamespace(in_use=nullcontext)

    def __init__(self, lines):
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.files = FileServicer(SimpleNamespace(get=lambda _: self))
        self._connections = [connection_with(b"".join(framed(lines)))]

    def check_alive(self):
        pass

    @asynccontextmanager
    async def connect(self):
        if not self._connections:
            raise errors.FailedPreconditionError("it has ended")
        yield self._connections.pop()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(seconds * (seconds > 1)))


async def outcome(work):
    try:
        return await work
    except errors.SkerryError as error:
        complaint = str(error)
    assert complaint.isprintable()
    assert len(complaint) < 2000
    return None


async def every(stream):
    return [each async for each in stream]


@fuzzed(b"OK 1073741824\n", b"OK 0\n", runs=300)
async def test_firecrackers_answer_to_a_vsock_connect(data):
    loop = asyncio.get_running_loop()
    with (
        tempfile.TemporaryDirectory() as root,
        socket.create_server(f"{root}/vsock.sock", family=socket.AF_UNIX) as listener,
    ):
        listener.setblocking(False)
        jail = SimpleNamespace(root=Path(root))
        connecting = asyncio.create_task(Firecracker.connect(None, jail))
        with (await loop.sock_accept(listener))[0] as vmm:
            assert await loop.sock_recv(vmm, 100) == b"CONNECT 1024\n"
            vmm.send(data[:60_000])
            vmm.shutdown(socket.SHUT_WR)
            try:
                sock = await connecting
            except ConnectionRefusedError:
                # The node has hung up, so tries that are refused leave no sockets behind.
                with pytest.raises(ConnectionError):
                    vmm.send(b"more")
                return False
            with sock:
                answer, newline, rest = data[:60_000].partition(b"\n")
                assert (answer[:3], answer[3:].isdigit(), newline) == (b"OK ", True, b"\n")
                # It has taken that line, and nothing of a frame.
                assert sock.recv(60_000) == rest
    return True


@fuzzed(b"".join(framed(line({"a": [1]}, data=b"xy") + line({}))), runs=2000)
async def test_frames(data):
    connection, frames = connection_with(data), []
    with suppress(ProtocolError, ConnectionError):
        while frame := await connection.receive():
            frames.append(frame)
    assert sum(len(frame.payload) + 10 for frame in frames) <= len(data)
    return frames


@fuzzed(
    line({"version": 1, "cpu": 1, "disk": 2, "seconds": 3, "free_mib": 4, "offset": 5}) + line({}),
    line(dict.fromkeys(metrics._FROM_THE_GUEST, 1)),
    line({"seconds": 1}) + line({"error": "GUEST_ERROR", "message": "no"}),
    runs=150,
)
async def test_answers_about_the_machine(data):
    calls = (
        *(agent.flush, agent.idle_seconds, agent.free_mib),
        lambda machine: agent.wake(machine, {}),
        lambda machine: metrics._sample(machine, 0),
        lambda machine: processes.write_stdin(machine, ID, b"", "", 0, False),
    )
    return any([await outcome(call(Scripted(data))) for call in calls])


@fuzzed(line(PROCESS) + line(PROCESS | {"sequence": 2}) + line({}))
async def test_descriptions_of_processes(data):
    await outcome(processes.wait(Scripted(data), ID, 0, False))
    found, _ = await outcome(processes.page(Scripted(data), 0, 0, 10, True)) or ([], 0)
    for process in found:
        process.start_time.ToDatetime()
        json.dumps(envd._describe(process))
    return found


@fuzzed(
    line({"event": "start", "process": ID, "pid": 7})
    + line({"event": "stdout", "offset": 0}, data=b"ab")
    + line({"event": "stdout", "offset": 2}, data=b"c")
    + line({})
    + line({"event": "stderr", "offset": 9}, data=b"\xc3")
    + line({"event": "exit", "offset": 10, "code": 0, "signal": 9, "timed_out": True})
)
async def test_a_commands_output(data):
    events, offset = await outcome(every(joined(processes.attach(Scripted(data), "web", 0)))), 0
    for event in events or ():
        assert event.offset == offset + event.lost_bytes
        offset = event.offset + len(event.stdout + event.stderr)
    return events


@fuzzed(line({}, data=b"ab") + line({}) + line({"end": True}) + line({"closed": True}))
async def test_a_ports_stream(data):
    async def receive(machine):
        with explaining(machine):
            async with machine.connect() as connection:
                while await port_servicer._receive(machine, connection):
                    pass
        return True

    return await outcome(receive(Scripted(data)))


def check_can_be_shown(file):
    FileInfo.from_message(file)
    json.dumps([filesystem.to_entry(file), volume_files._describe(file)])


@fuzzed(line({"split": 0, "after": "b", "done": True}, [FILE, FILE | {"type": "folder"}]))
async def test_listings(data):
    page = await outcome(Scripted(data).files.ListFiles(pb.ListFilesRequest(path="/"), None))
    for file in page.files if page else ():
        check_can_be_shown(file)
    return page


@fuzzed(line({"file": FILE}, data=b"ab") + line({"done": True}, data=b"cd"))
async def test_a_files_content(data):
    request = pb.ReadFileRequest(path="/a", length=4)
    if parts := await outcome(every(Scripted(data).files.ReadFile(request, None))):
        check_can_be_shown(parts[0].file)
        assert sum(len(part.data) for part in parts) <= request.length
    return parts


@fuzzed(line({"split": 0, "watch": "w", "path": "/a", "has_more": True, "done": True}, [EVENT]))
async def test_watches(data):
    request = pb.WatchFilesRequest(path="/a")
    if watch := await outcome(Scripted(data).files.CreateWatch(request, None)):
        assert watch.events or not watch.has_more
        list(map(FileEvent.from_message, watch.events))
        await outcome(every(watches._to_events(None, watch.path, watch.events, False)))
    return watch


def piece(path, type, size=0, **more):
    return {"path": path, "type": type, "mode": 493, "modified_ns": 1, "size": size, **more}


@fuzzed(
    line({"split": 0, "total": 4}, [piece("", "folder"), piece("a", "symlink", target="x")])
    + line({"split": 0, "total": 4}, [piece("b", "folder"), piece("b/c", "other")])
    + line({"split": 0, "total": 4}, [piece("b/a", "file", 2, continues=True)], b"12")
    + line({"split": 0, "total": 4, "done": True}, [piece("b/a", "file", 2)], b"34"),
    line({"split": 0, "total": 0}, [piece("", "folder"), piece("a", "symlink", target="x")])
    + line({"split": 0, "total": 0, "done": True}, [piece("a", "file"), piece("c", "folder")]),
    runs=300,
)
async def test_a_downloaded_tree_stays_in_its_destination(data):
    async def download(unpacker, outside):
        request = pb.DownloadFilesRequest(path="/a")
        async for response in Scripted(data).files.DownloadFiles(request, None):
            for each in response.pieces:
                Copied().count(each)
                each.link_target = each.link_target and str(outside)
            unpacker.add(response.pieces)
        unpacker.finish()
        return True

    with tempfile.TemporaryDirectory() as name:
        top, is_whole = Path(name), False
        (outside := top / "outside").mkdir()
        with suppress(OSError), closing(Unpacker(top / "in/side", follow=False)) as unpacker:
            is_whole = await outcome(download(unpacker, outside))
        assert {*top.glob("*"), *top.glob("*/*")} <= {outside, top / "in", top / "in/side"}
    return is_whole


@fuzzed(
    b"[ 1.0] Oops: int3: 0000 [#1]\r\nRIP: 0010:tick+0x8\r\nKernel panic - not syncing: Fatal\r\n",
    runs=300,
)
async def test_the_console(data):
    with (
        tempfile.TemporaryDirectory() as name,
        closing(Console(Path(name, "console"), lambda: None)) as console,
    ):
        os.write(console.descriptor, data[:60_000])
        told = f"{console.panic()}{console.last_line()}"
        assert told.isprintable()
        assert len(told) <= 500
        return console.panic()


async def test_a_watch_with_no_events_cannot_keep_its_reader_asking_for_more():
    machine = Scripted(line({"split": 0, "watch": "w", "has_more": True, "done": True}, []))
    with pytest.raises(errors.AbortedError, match="more events"):
        await machine.files.PollWatch(pb.PollWatchRequest(watch="wch-" + "a" * 20), None)


async def test_a_start_cannot_be_repeated_to_keep_the_node_busy():
    machine = Scripted(line({"event": "start", "pid": 7}) * 2)
    with pytest.raises(errors.AbortedError, match="twice"):
        await every(processes.attach(machine, ID, 0))


async def test_a_read_gives_no_more_than_was_asked_for():
    machine = Scripted(line({"file": FILE}, data=b"ab") + line({"done": True}, data=b"cd"))
    with pytest.raises(errors.AbortedError, match="more than it was asked for"):
        await every(machine.files.ReadFile(pb.ReadFileRequest(path="/a", length=3), None))
