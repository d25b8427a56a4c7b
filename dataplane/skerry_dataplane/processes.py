"""Calls to a guest's agent about commands."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from skerry import errors
from skerry.v1 import process_pb2 as pb
from skerry_common import ids
from skerry_dataplane.allowance import Allowance
from skerry_dataplane.calls import REFUSALS, explaining, number, opened, receive, tell
from skerry_dataplane.machine import Machine
from skerry_guest import protocol
from skerry_guest.protocol import Connection, Frame, Header, ProtocolError

ID_PREFIX = "prc"
MAX_TERMINAL_SIZE = 65_535
_RECONNECT_PAUSE_SECONDS = 0.02
_SILENCE_SECONDS = 3 * protocol.HEARTBEAT_SECONDS
# Half of what a gRPC client accepts by default.
_MAX_PAGE_BYTES = 2 << 20
# Each is well over what an honest agent can reach. Together they bound a whole listing.
MAX_LISTED = 4096
_MAX_LISTED_PROCESS_BYTES = 32 << 10
# The end of the last year that a timestamp can hold.
_MAX_SECONDS = 253_402_300_800
REFUSALS.update(
    PROGRAM_NOT_FOUND=errors.FailedPreconditionError,
    PROGRAM_NOT_EXECUTABLE=errors.FailedPreconditionError,
    WORKING_FOLDER_NOT_FOUND=errors.FailedPreconditionError,
    NO_TERMINAL=errors.FailedPreconditionError,
    PROCESS_NOT_FOUND=errors.NotFoundError,
    NAME_TAKEN=errors.AlreadyExistsError,
    OFFSET_OUT_OF_RANGE=errors.OutOfRangeError,
    TOO_MANY_PROCESSES=errors.ResourceExhaustedError,
    GUEST_EXHAUSTED=errors.ResourceExhaustedError,
)


def run(
    machine: Machine, process: str, command: Header, stdin: bytes = b"", keep_open: bool = False
) -> AsyncGenerator[pb.ProcessEvent, None]:
    header = {"call": "run", "command": command, "keep_stdin_open": keep_open}
    request = Frame({**header, "process": process, "offset": 0}, stdin)
    return _follow(machine, request, command.get("timeout_seconds", 0))


def attach(
    machine: Machine, process: str, offset: int, passive: bool = False
) -> AsyncGenerator[pb.ProcessEvent, None]:
    return _follow(machine, _attachment(process, offset, passive))


async def start(
    machine: Machine, process: str, command: Header, stdin: bytes, keep_open: bool
) -> pb.Process:
    header = {"call": "start", "process": process, "command": command, "keep_stdin_open": keep_open}
    return await _ask_about(machine, Frame(header, stdin))


async def describe(machine: Machine, process: str) -> pb.Process:
    return await _ask_about(machine, Frame({"call": "describe", "process": process}))


async def page(
    machine: Machine, after: int, listed: int, size: int, show_ended: bool
) -> tuple[list[pb.Process], int]:
    """Also returns the `after` of the next page, or 0 if there is none.

    `listed` counts the processes of the pages before.
    """
    request = Frame(
        {"call": "processes", "after": after, "limit": size + 1, "show_ended": show_ended}
    )
    found: list[pb.Process] = []
    size_bytes = 0
    with explaining(machine):
        async with opened(machine, request) as (connection, frame):
            while frame.header:
                if len(found) == size or size_bytes > _MAX_PAGE_BYTES:
                    return found, after
                found.append(parse_process(frame))
                size_bytes += (own_bytes := found[-1].ByteSize())
                if listed + len(found) > MAX_LISTED or own_bytes > _MAX_LISTED_PROCESS_BYTES:
                    raise ProtocolError("its list is too long")
                before, after = after, number(frame, "sequence")
                if after <= before:
                    raise ProtocolError("its list went backwards")
                try:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        frame = await receive(connection)
                except OSError:
                    # A snapshot has cut the connection, so the page ends early.
                    return found, after
    return found, 0


async def wait(machine: Machine, process: str, seconds: float, detach: bool) -> pb.Process:
    """`seconds` may be infinite."""
    deadline = time.monotonic() + seconds
    with explaining(machine):
        while True:
            left = max(min(deadline - time.monotonic(), protocol.HEARTBEAT_SECONDS), 0)
            request = Frame({"call": "wait", "process": process, "seconds": left, "detach": detach})
            async with opened(machine, request) as (connection, frame):
                with suppress(OSError):
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        frame = await receive(connection)
            described = parse_process(frame)
            if described.HasField("exit") or time.monotonic() >= deadline:
                return described
            # A name may come to mean another process.
            process = described.id
            await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)


async def write_stdin(
    machine: Machine, process: str, data: bytes, writer: str, offset: int | None, close: bool
) -> pb.WriteProcessStdinResponse:
    header = {
        "call": "write",
        "process": process,
        "writer": writer,
        "offset": offset,
        "close": close,
    }
    # The answer waits for the process to read, and only a write with an offset can be repeated.
    opening = opened(machine, Frame(header, data), patient=True, repeatable=offset is not None)
    with explaining(machine):
        async with opening as (_, reply):
            return pb.WriteProcessStdinResponse(
                offset=number(reply, "offset"), closed=reply.header.get("closed") is True
            )


async def send_signal(machine: Machine, process: str, signal: int) -> None:
    request = Frame({"call": "signal", "process": process, "signal": signal})
    await tell(machine, request, repeatable=False)


async def resize(machine: Machine, process: str, size: tuple[int, int]) -> None:
    await tell(machine, Frame({"call": "resize", "process": process, "terminal": size}))


def parse_process(frame: Frame) -> pb.Process:
    header = frame.header
    argv, size, exit = header.get("argv"), header.get("terminal"), header.get("exit")
    env = header.get("env", [])
    if not (isinstance(argv, list) and isinstance(env, list)):
        raise ProtocolError("its argv or its env is not a list")
    process = pb.Process(
        id=_id(header.get("process")),
        name=_text(header.get("name")),
        pid=number(frame, "pid", below=2**31),
        argv=map(_text, argv),
        env=dict(_text(each).partition("=")[::2] for each in env),
        user=_text(header.get("user")),
        cwd=_text(header.get("cwd")),
        detached=header.get("detached") is True,
        stdin_open=header.get("stdin_open") is True,
        retained_offset=number(frame, "retained_offset"),
        output_bytes=number(frame, "output_bytes"),
        exit=_exit(Frame(exit)) if isinstance(exit, dict) else None,
    )
    process.start_time.seconds = number(frame, "start_seconds", below=_MAX_SECONDS)
    if isinstance(size, list):
        sides = Frame(dict(zip(("columns", "rows"), size, strict=False)))
        process.terminal.columns = number(sides, "columns", below=MAX_TERMINAL_SIZE + 1)
        process.terminal.rows = number(sides, "rows", below=MAX_TERMINAL_SIZE + 1)
    return process


def parse_event(frame: Frame, process: str, offset: int) -> pb.ProcessEvent:
    """`offset` is where the reader stands. An event may skip ahead of it, but never go back."""
    event = pb.ProcessEvent(offset=offset)
    kind = frame.header.get("event")
    if kind == "start":
        is_id = ids.has_form(ID_PREFIX, process)
        event.start.process = process if is_id else _id(frame.header.get("process"))
        event.start.pid = number(frame, "pid", below=2**31)
        return event
    event.offset = number(frame, "offset")
    if event.offset < offset:
        raise ProtocolError("its output went backwards")
    event.lost_bytes = event.offset - offset
    if kind == "stdout":
        event.stdout = frame.payload
    elif kind == "stderr":
        event.stderr = frame.payload
    elif kind == "exit":
        event.exit.CopyFrom(_exit(frame))
    else:
        raise ProtocolError("it sent an unknown event")
    return event


def _exit(frame: Frame) -> pb.ProcessEvent.Exit:
    return pb.ProcessEvent.Exit(
        code=number(frame, "code", below=256),
        signal=number(frame, "signal", below=128),
        timed_out=frame.header.get("timed_out") is True,
    )


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ProtocolError("it described a process with something that is not text")
    # JSON can spell half of a surrogate pair, which protobuf refuses.
    return value.encode(errors="replace").decode()


def _id(value: object) -> str:
    if not (isinstance(value, str) and ids.has_form(ID_PREFIX, value)):
        raise ProtocolError("it gave a process a malformed id")
    return value


async def _ask_about(machine: Machine, request: Frame) -> pb.Process:
    with explaining(machine):
        async with opened(machine, request) as (_, reply):
            return parse_process(reply)


async def _follow(
    machine: Machine, request: Frame, timeout_seconds: float = 0
) -> AsyncGenerator[pb.ProcessEvent, None]:
    """Continues from the same offset whenever the connection is cut, as a snapshot cuts it."""
    process, offset = request.header["process"], request.header["offset"]
    has_started, allowance = False, Allowance(machine, timeout_seconds)
    with explaining(machine):
        while True:
            async with opened(machine, request) as (connection, frame):
                while True:
                    event = parse_event(frame, process, offset)
                    # A name may come to mean another process.
                    process = event.start.process or process
                    if event.HasField("exit"):
                        yield event
                        return
                    allowance.spend()
                    if not (has_started and event.HasField("start")):
                        yield event
                        allowance.skip()
                    has_started = True
                    offset = event.offset + len(event.stdout) + len(event.stderr)
                    try:
                        frame = await next_frame(connection, allowance.spend)
                    except OSError:
                        break
                    if frame.header.get("event") == "start":
                        raise ProtocolError("it began a command twice")
            request = _attachment(process, offset, request.header.get("passive", False))
            await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)


async def next_frame(
    connection: Connection, on_heartbeat: Callable[[], None] = lambda: None
) -> Frame:
    """Passes over heartbeats, and raises `TimeoutError` if they stop."""
    while True:
        async with asyncio.timeout(_SILENCE_SECONDS):
            frame = await receive(connection)
        if frame.header or frame.payload:
            return frame
        on_heartbeat()
        # However fast a guest sends heartbeats, it cannot keep this process busy with them.
        await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)


def _attachment(process: str, offset: int, passive: bool) -> Frame:
    return Frame({"call": "attach", "process": process, "offset": offset, "passive": passive})
