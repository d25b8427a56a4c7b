"""Calls to a guest's agent. Every byte of an answer is treated as hostile."""

import asyncio
import itertools
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from skerry import errors
from skerry.internal.v1.common_pb2 import ChangeMarks
from skerry.v1 import process_pb2
from skerry_common import ids
from skerry_dataplane.machine import Machine
from skerry_guest import protocol, wiring
from skerry_guest.protocol import Connection, Frame, Header, ProtocolError

# How long an agent may take to begin an answer that needs no waiting.
_ANSWER_SECONDS = 60
_FIRST_TRY_SECONDS = 3
_RECONNECT_PAUSE_SECONDS = 0.02
_ERRORS: dict[str, type[errors.SkerryError]] = {
    "PROGRAM_NOT_FOUND": errors.FailedPreconditionError,
    "PROGRAM_NOT_EXECUTABLE": errors.FailedPreconditionError,
    "WORKING_FOLDER_NOT_FOUND": errors.FailedPreconditionError,
    "USER_NOT_FOUND": errors.FailedPreconditionError,
    "PROCESS_NOT_FOUND": errors.NotFoundError,
    "OFFSET_OUT_OF_RANGE": errors.OutOfRangeError,
    "TOO_MANY_PROCESSES": errors.ResourceExhaustedError,
    "GUEST_ERROR": errors.FailedPreconditionError,
}


async def wake(
    machine: Machine,
    env: Mapping[str, str] | None,
    grow_to_bytes: int = 0,
    *,
    has_moved: bool = False,
) -> None:
    """Gives the guest its hostname, entropy, environment, disk size and clock.

    It is repeated until answered, since the first connection after a restore is often cut. The
    caller sets the deadline. A guest that `has_moved` had connections in another namespace.
    """
    header = {
        "call": "wake",
        "hostname": machine.id,
        "env": None if env is None else dict(env),
        "has_moved": has_moved,
        "grow_to_bytes": grow_to_bytes,
    }

    patience = _growing_patience()

    async def attempt() -> None:
        async with machine.connect() as connection, asyncio.timeout(next(patience)):
            await connection.send(header, os.urandom(64))
            if (await _receive(connection)).header.get("version") != protocol.VERSION:
                raise ProtocolError("it speaks another version of the protocol")
            await connection.send({"time_ns": time.time_ns()})
            await _receive(connection)

    with _explaining(machine):
        await _retrying(float("inf"))(attempt)


async def trust(machine: Machine, authority: str) -> None:
    await _tell(machine, Frame({"call": "trust"}, authority.encode()))


async def set_env(machine: Machine, env: Mapping[str, str]) -> None:
    await _tell(machine, Frame({"call": "env", "env": dict(env)}))


async def flush(machine: Machine) -> ChangeMarks:
    """The caller sets the deadline."""
    with _explaining(machine):
        async with _open(machine, Frame({"call": "flush"})) as (_, reply):
            return ChangeMarks(cpu=_number(reply, "cpu"), disk=_number(reply, "disk"))


async def idle_seconds(machine: Machine) -> int:
    """Since the guest last had any process."""
    with _explaining(machine):
        async with _open(machine, Frame({"call": "idle"})) as (_, reply):
            return _number(reply, "seconds")


async def settle(machine: Machine) -> None:
    """Before a base snapshot: reads in what a first command needs, and writes out dirty pages.

    Whatever is left undone here is done again by every sandbox restored from the snapshot.
    """
    command = {"shell": f"{wiring.BUSYBOX} sync"}
    async for _ in run(machine, ids.new("prc"), command):
        pass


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
    opening = _open(machine, Frame(header, data), patient=True, repeatable=offset is not None)
    with _explaining(machine):
        async with opening as (_, reply):
            return process_pb2.WriteProcessStdinResponse(
                offset=_number(reply, "offset"), closed=reply.header.get("closed") is True
            )


async def send_signal(machine: Machine, process: str, number: int) -> None:
    request = Frame({"call": "signal", "process": process, "signal": number})
    await _tell(machine, request, repeatable=False)


def parse_event(frame: Frame, process: str, offset: int) -> process_pb2.ProcessEvent:
    """`offset` is where the reader stands. An event may skip ahead of it, but never go back."""
    event = process_pb2.ProcessEvent(offset=offset)
    kind = frame.header.get("event")
    if kind == "start":
        event.start.process, event.start.pid = process, _number(frame, "pid", below=2**31)
        return event
    event.offset = _number(frame, "offset")
    if event.offset < offset:
        raise ProtocolError("its output went backwards")
    if kind == "stdout":
        event.stdout = frame.payload
    elif kind == "stderr":
        event.stderr = frame.payload
    elif kind == "exit":
        event.exit.code = _number(frame, "code", below=256)
        event.exit.signal = _number(frame, "signal", below=128)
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
    with _explaining(machine):
        while True:
            async with _open(machine, request) as (connection, frame):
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
            frame = await _receive(connection)
        if frame.header:
            return frame
        # However fast a guest sends heartbeats, it cannot keep this process busy with them.
        await asyncio.sleep(_RECONNECT_PAUSE_SECONDS)


async def _tell(machine: Machine, request: Frame, *, repeatable: bool = True) -> None:
    with _explaining(machine):
        async with _open(machine, request, repeatable=repeatable):
            return


def _attachment(process: str, offset: int) -> Frame:
    return Frame({"call": "attach", "process": process, "offset": offset})


@asynccontextmanager
async def _open(
    machine: Machine, request: Frame, *, patient: bool = False, repeatable: bool = True
) -> AsyncIterator[tuple[Connection, Frame]]:
    """Sends a request, and yields the connection with the first frame of the answer."""
    patience = _growing_patience() if repeatable else itertools.repeat(_ANSWER_SECONDS)
    async with AsyncExitStack() as resources:

        async def connect() -> Connection:
            await resources.aclose()
            await machine.thawed.wait()
            return await resources.enter_async_context(machine.connect())

        async def ask() -> tuple[Connection, Frame]:
            connection: Connection = await _retrying(_ANSWER_SECONDS)(connect)
            async with asyncio.timeout(None if patient else next(patience)):
                await connection.send(request.header, request.payload)
                return connection, await _receive(connection)

        # The time for which the guest was frozen is not held against it.
        while await machine.thawed.wait():
            freezes = machine.freezes
            try:
                answer: tuple[Connection, Frame] = await _retrying(
                    _ANSWER_SECONDS if repeatable else 0
                )(ask)
                break
            except OSError:
                if not repeatable or machine.freezes == freezes:
                    raise
        yield answer


async def _receive(connection: Connection) -> Frame:
    frame = await connection.receive()
    if "error" in frame.header:
        reason, message = frame.header["error"], frame.header.get("message")
        if not (isinstance(reason, str) and reason in _ERRORS and isinstance(message, str)):
            raise ProtocolError("it sent an unknown error")
        raise _ERRORS[reason](errors.printable(message), reason)
    return frame


def _number(frame: Frame, name: str, below: int = 2**62) -> int:
    value: Any = frame.header.get(name)
    if type(value) is not int or not 0 <= value < below:
        raise ProtocolError(f"its {name} is not a valid number")
    return value


def _growing_patience() -> Iterator[float]:
    """Seconds for each try.

    Just after a snapshot, a guest on Firecracker can accept a connection and drop it without a
    word, so the first try is short. A busy node needs longer each time.
    """
    return (min(_FIRST_TRY_SECONDS * 2**tries, _ANSWER_SECONDS) for tries in itertools.count())


def _retrying(seconds: float) -> AsyncRetrying:
    return AsyncRetrying(
        retry=retry_if_exception_type(OSError),
        wait=wait_exponential(multiplier=0.002, max=0.1),
        stop=stop_after_delay(seconds),
        reraise=True,
    )


@contextmanager
def _explaining(machine: Machine) -> Iterator[None]:
    try:
        yield
    except (OSError, ProtocolError) as error:
        machine.check_alive()
        fault = f"is broken ({error})" if isinstance(error, ProtocolError) else "does not answer"
        raise errors.AbortedError(
            f"the agent in sandbox {machine.id} {fault}; try again, or delete the sandbox",
            "AGENT_FAILED",
        ) from None
