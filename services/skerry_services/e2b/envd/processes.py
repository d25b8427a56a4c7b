"""envd's `process.Process`: commands and terminals."""

import asyncio
import base64
import re
import signal
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BeforeValidator

from skerry._messages import build
from skerry.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    SkerryError,
)
from skerry.limits import MAX_TIMEOUT_SECONDS
from skerry.process import AsyncProcess, to_duration
from skerry.results import Exit
from skerry.v1 import process_pb2 as pb
from skerry_common.tasks import in_background
from skerry_services.e2b.envd import connect
from skerry_services.e2b.envd.guests import Guest
from skerry_services.e2b.envd.timing import until
from skerry_services.e2b.wire import Count, Json, Model

# It is given to each command, because a fork keeps the variables of its parent.
ID_VARIABLE = "E2B_SANDBOX_ID"
_KEEPALIVE: Json = {"event": {"keepalive": {}}}
_UNFINISHED = re.compile(
    rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z",
)

routes = web.RouteTableDef()
service = connect.Service("process.Process", routes)


def _from_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise ValueError("it must be base64")
    return base64.b64decode(text.rstrip("=") + "=" * (-len(text.rstrip("=")) % 4), b"-_", True)


Bytes = Annotated[bytes, BeforeValidator(_from_base64)]


class Config(Model):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str = ""


class Size(Model):
    cols: Count = 0
    rows: Count = 0


class Pty(Model):
    size: Size = Size()


class Start(Model):
    process: Config
    pty: Pty | None = None
    tag: str = ""
    stdin: bool = True


class Selector(Model):
    pid: int = 0
    tag: str = ""

    def __str__(self) -> str:
        return self.tag or str(self.pid)


class Selection(Model):
    process: Selector


class Resize(Selection):
    pty: Pty | None = None


class Input(Model):
    stdin: Bytes = b""
    pty: Bytes = b""


class Data(Model):
    input: Input = Input()


class Sending(Selection, Data):
    pass


class Signalling(Selection):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


class InputEvent(Model):
    start: Selection | None = None
    data: Data | None = None


@service.streaming("Start", Start, _KEEPALIVE)
async def start(guest: Guest, asked: Start, timeout: float | None) -> AsyncGenerator[Json, None]:
    config, size = asked.process, asked.pty and asked.pty.size
    wanted = build(
        pb.RunProcessRequest,
        sandbox=guest.id,
        user=guest.user,
        argv=[config.cmd, *config.args],
        env={ID_VARIABLE: guest.id} | config.envs,
        cwd=config.cwd,
        name=asked.tag,
        terminal=size and pb.Terminal(columns=size.cols, rows=size.rows),
        keep_stdin_open=asked.stdin or bool(size),
        timeout=to_duration(timeout and min(timeout, MAX_TIMEOUT_SECONDS)),
        request_id=str(uuid.uuid4()),
    )
    process = await AsyncProcess.start(guest.api, wanted)
    try:
        async with aclosing(_events(process, bool(size))) as events:
            async for event in events:
                yield event
    except (GeneratorExit, asyncio.CancelledError):
        # The caller has left, and the command is not to wait for it.
        in_background(_detach(process))
        raise


@service.streaming("Connect", Selection, _KEEPALIVE)
async def attach(
    guest: Guest, asked: Selection, timeout: float | None
) -> AsyncGenerator[Json, None]:
    found = await _find(guest, asked.process)
    process = AsyncProcess(guest.api, guest.id, found.id, found.pid, found.output_bytes)
    async with aclosing(until(timeout, _events(process, found.HasField("terminal")))) as events:
        async for event in events:
            yield event


@service.unary("List", Model)
async def list_processes(guest: Guest, _: Model) -> Json:
    wanted = pb.ListProcessesRequest(sandbox=guest.id)
    found = await guest.api.pages("ListProcesses", wanted, "processes")
    return {"processes": [_describe(each) for each in found]}


@service.unary("Update", Resize)
async def resize(guest: Guest, asked: Resize) -> Json:
    if asked.pty:
        await _handle(guest, asked.process).resize(asked.pty.size.cols, asked.pty.size.rows)
    return {}


@service.unary("SendInput", Sending)
async def send_input(guest: Guest, asked: Sending) -> Json:
    await _write(_handle(guest, asked.process), asked.input)
    return {}


@service.gathering("StreamInput", InputEvent)
async def stream_input(guest: Guest, events: AsyncGenerator[InputEvent, None]) -> Json:
    process = None
    async for event in events:
        if event.start:
            found = await _find(guest, event.start.process)
            process = AsyncProcess(guest.api, guest.id, found.id, found.pid)
        elif event.data:
            if process is None:
                raise InvalidArgumentError("data came before start; name the process first")
            await _write(process, event.data.input)
        # It may be large, and the next may be long in coming.
        del event
    return {}


@service.unary("CloseStdin", Selection)
async def close_stdin(guest: Guest, asked: Selection) -> Json:
    await _handle(guest, asked.process).close_stdin()
    return {}


@service.unary("SendSignal", Signalling)
async def send_signal(guest: Guest, asked: Signalling) -> Json:
    found = await _find(guest, asked.process)
    process = AsyncProcess(guest.api, guest.id, found.id, found.pid)
    if asked.signal in ("SIGNAL_SIGTERM", signal.SIGTERM):
        await process.signal(signal.SIGTERM)
    else:
        await process.kill()
        # So that the caller's next command does not find its pid.
        await process.wait(timeout=5)
    return {}


def whole_characters(data: bytes) -> tuple[bytes, bytes]:
    """Parts off a character that is not complete, as some SDKs decode each piece by itself."""
    unfinished = _UNFINISHED.search(data, max(len(data) - 3, 0))
    return (data[: unfinished.start()], unfinished[0]) if unfinished else (data, b"")


async def _events(process: AsyncProcess, has_terminal: bool) -> AsyncGenerator[Json, None]:
    def output(stream: str, data: bytes) -> Json:
        name = "pty" if has_terminal else stream
        return {"event": {"data": {name: base64.b64encode(data).decode()}}}

    yield {"event": {"start": {"pid": process.pid}}}
    held = {"stdout": b"", "stderr": b""}
    async with aclosing(process.output()) as pieces:
        async for piece in pieces:
            data, held[piece.stream] = whole_characters(held[piece.stream] + piece.data)
            if data:
                yield output(piece.stream, data)
    for stream, data in held.items():
        if data:
            yield output(stream, data)
    assert process.exit is not None
    if process.exit.timed_out:
        raise DeadlineExceededError("the command was killed when its timeout passed")
    yield {"event": {"end": _ending(process.exit)}}


def _ending(exit: Exit) -> Json:
    if exit.signal:
        name = signal.strsignal(exit.signal) if exit.signal in signal.valid_signals() else None
        status = f"signal: {str(name or exit.signal).lower()}"
        return {"exitCode": -1, "status": status, "error": status}
    status = f"exit status {exit.exit_code}"
    end = {"exitCode": exit.exit_code, "exited": True, "status": status}
    return end | ({"error": status} if exit.exit_code else {})


def _describe(process: pb.Process) -> Json:
    config = {
        "cmd": "".join(process.argv[:1]),
        "args": process.argv[1:],
        "envs": {name: value for name, value in process.env.items() if name != ID_VARIABLE},
        "cwd": process.cwd,
    }
    return {"pid": process.pid, "config": config} | ({"tag": process.name} if process.name else {})


def _handle(guest: Guest, selector: Selector) -> AsyncProcess:
    return AsyncProcess(guest.api, guest.id, str(selector), selector.pid)


async def _find(guest: Guest, selector: Selector) -> pb.Process:
    wanted = pb.GetProcessRequest(sandbox=guest.id, process=str(selector))
    found: pb.Process = await guest.api.call_repeating("GetProcess", wanted)
    return found


async def _write(process: AsyncProcess, given: Input) -> None:
    if not await process.write(given.stdin + given.pty):
        raise FailedPreconditionError("the command's input is closed; start it with stdin=True")


async def _detach(process: AsyncProcess) -> None:
    with suppress(SkerryError):
        await process.wait(timeout=0)
