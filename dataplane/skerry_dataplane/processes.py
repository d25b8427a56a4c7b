"""Calls to a guest's agent about commands."""

import asyncio
from collections.abc import AsyncGenerator

from skerry import errors
from skerry.v1 import process_pb2
from skerry_dataplane.calls import (
    REFUSALS,
    explaining,
    number,
    opened,
    receive,
    tell,
)
from skerry_dataplane.machine import Machine
from skerry_guest import protocol
from skerry_guest.protocol import Connection, Frame, Header, ProtocolError

_RECONNECT_PAUSE_SECONDS = 0.02
REFUSALS.update(
    PROGRAM_NOT_FOUND=errors.FailedPreconditionError,
    PROGRAM_NOT_EXECUTABLE=errors.FailedPreconditionError,
    WORKING_FOLDER_NOT_FOUND=errors.FailedPreconditionError,
    PROCESS_NOT_FOUND=errors.NotFoundError,
    OFFSET_OUT_OF_RANGE=errors.OutOfRangeError,
    TOO_MANY_PROCESSES=errors.ResourceExhaustedError,
)


def run(
    machine: Machine, process: str, command: Header, stdin: bytes = b"", keep_open: bool = False
) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
    header = {"call": "run", "command": command, "keep_stdin_open": keep_open}
    return _follow(machine, Frame({**header, "process": process, "offset": 0}, stdin))


def attach(
    machine: Machine, process: str, offset: int
) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
    return _follow(machine, _attachment(process, offset))


async def write_stdin(
    machine: Machine, process: str, data: bytes, offset: int | None, close: bool
) -> process_pb2.WriteProcessStdinResponse:
    header = {"call": "write", "process": process, "offset": offset, "close": close}
    # The answer waits for the process to read, and only a write with an offset can be repeated.
    opening = opened(machine, Frame(header, data), patient=True, repeatable=offset is not None)
    with explaining(machine):
        async with opening as (_, reply):
            return process_pb2.WriteProcessStdinResponse(
                offset=number(reply, "offset"), closed=reply.header.get("closed") is True
            )


async def send_signal(machine: Machine, process: str, signal: int) -> None:
    request = Frame({"call": "signal", "process": process, "signal": signal})
    await tell(machine, request, repeatable=False)


def parse_event(frame: Frame, process: str, offset: int) -> process_pb2.ProcessEvent:
    """`offset` is where the reader stands. An event may skip ahead of it, but never go back."""
    event = process_pb2.ProcessEvent(offset=offset)
    kind = frame.header.get("event")
    if kind == "start":
        event.start.process, event.start.pid = process, number(frame, "pid", below=2**31)
        return event
    event.offset = number(frame, "offset")
    if event.offset < offset:
        raise ProtocolError("its output went backwards")
    if kind == "stdout":
        event.stdout = frame.payload
    elif kind == "stderr":
        event.stderr = frame.payload
    elif kind == "exit":
        event.exit.code = number(frame, "code", below=256)
        event.exit.signal = number(frame, "signal", below=128)
        event.exit.timed_out = frame.header.get("timed_out") is True
    else:
        raise ProtocolError("it sent an unknown event")
    return event


async def _follow(
    machine: Machine, request: Frame
) -> AsyncGenerator[process_pb2.ProcessEvent, None]:
    """Continues from the same offset whenever the connection is cut, as a snapshot cuts it."""
    process, offset = request.header["process"], request.header["offset"]
    has_started = False
    with explaining(machine):
        while True:
            async with opened(machine, request) as (connection, frame):
                while True:
                    event = parse_event(frame, process, offset)
                    if not (has_started and event.HasField("start")):
                        yield event
                    if event.HasField("exit"):
                        return
                    has_started = True
                    offset = event.offset + len(event.stdout) + len(event.stderr)
                    try:
                        frame = await _next_event(connection)
                    except OSError:
                        break
            request = _attachment(process, offset)
            await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)


async def _next_event(connection: Connection) -> Frame:
    while True:
        async with asyncio.timeout(3 * protocol.HEARTBEAT_SECONDS):
            frame = await receive(connection)
        if frame.header:
            return frame
        # However fast a guest sends heartbeats, it cannot keep this process busy with them.
        await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)


def _attachment(process: str, offset: int) -> Frame:
    return Frame({"call": "attach", "process": process, "offset": offset})
