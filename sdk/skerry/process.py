"""A command that runs in a sandbox: its input, its output and its end."""

import asyncio
import math
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from google.protobuf.message import Message

from skerry import errors, limits
from skerry._deriving import blocking, iterating
from skerry._messages import build
from skerry._sources import Content, items
from skerry._transport import Transport, is_outage
from skerry.results import Exit, Output, ProcessInfo, Result, to_exit
from skerry.v1 import process_pb2 as pb

Stdin = Content

MAX_CAPTURED_BYTES = 256 << 20
_SIGKILL = 9
# How long `wait` lets another thread or task sit on a piece of output, and how often it looks.
_STALLED_SECONDS = 30
_LOOK_SECONDS = 1


@dataclass
class _Reading:
    """A call of `output` that is under way. Nothing tells it if its caller has left the loop."""

    # Who was handed the last piece and has not come back for more, and when.
    holder: object = None
    since: float = math.inf


@dataclass
class _Writer:
    """The agent counts the bytes of each, so that a repeated call writes nothing twice."""

    name: str
    offset: int = 0


class AsyncProcess:
    """If the connection breaks or a service restarts, it continues where it was."""

    def __init__(
        self,
        transport: Transport,
        sandbox_id: str,
        id: str,
        pid: int,
        offset: int = 0,
        passive: bool = False,
    ) -> None:
        self.id = id
        self.pid = pid
        # How far the output has been read, which is where another client would continue.
        self.offset = offset
        # Set once the output has been read to its end, or `wait` has seen the end.
        self.exit: Exit | None = None
        self._transport = transport
        self._names: dict[str, Any] = {"sandbox": sandbox_id, "process": id}
        self._is_passive = passive
        self._events: AsyncGenerator[pb.ProcessEvent, None] | None = None
        self._after_gap: pb.ProcessEvent | None = None
        self._reading: _Reading | None = None
        self._is_read_out = False
        self._lets_go = True
        self._idle_writers: list[_Writer] = []

    @classmethod
    async def start(cls, transport: Transport, request: pb.RunProcessRequest) -> Self:
        if request.detached:
            started = await _ask(transport, "StartProcess", request)
            return cls(transport, request.sandbox, started.id, started.pid)
        first, events = await transport.open_stream("RunProcess", request, is_outage)
        process = cls(transport, request.sandbox, first.start.process, first.start.pid)
        process._events, process._lets_go = events, False
        return process

    async def output(
        self, *, follow: bool = True, on_gap: Callable[[int], object] | None = None
    ) -> AsyncGenerator[Output, None]:
        """Yields output as it comes, until the command ends. A second call continues the first.

        Without `follow` it stops at what has been written so far. Where output is no longer kept,
        `on_gap` gets the number of bytes lost. Without one, that raises `DataLossError`.
        """
        end = math.inf if follow else (await self.info()).output_bytes
        self._reading = reading = _Reading()
        try:
            while not self._is_read_out and self.offset < end:
                event, self._after_gap = self._after_gap or await self._next_event(), None
                if lost := event.offset - self.offset:
                    self.offset, self._after_gap = event.offset, event
                    if on_gap is None:
                        raise errors.DataLossError(
                            f"{lost} bytes of output are no longer kept; read again for the rest",
                            "OUTPUT_LOST",
                        )
                    on_gap(lost)
                elif event.HasField("exit"):
                    self.exit, self._is_read_out = to_exit(event.exit), True
                elif data := event.stdout or event.stderr:
                    self.offset += len(data)
                    reading.holder, reading.since = _caller(), time.monotonic()
                    yield Output("stdout" if event.stdout else "stderr", data, event.offset)
                    reading.holder, reading.since = None, math.inf
        finally:
            # An abandoned generator may be closed late, when the next one is reading already.
            if self._reading is reading:
                self._reading = None
                # A stream that stayed open and unread would hold a detached command back.
                if self._is_read_out or self._lets_go:
                    await self.disconnect()

    async def disconnect(self) -> None:
        """Stops reading, and leaves the command running. A later read continues from `offset`."""
        events, self._events = self._events, None
        if events:
            await events.aclose()

    async def info(self) -> ProcessInfo:
        """Describes the command as it is now."""
        request = pb.GetProcessRequest(**self._names)
        return ProcessInfo.from_message(await _ask(self._transport, "GetProcess", request))

    async def wait(self, timeout: float | None = None) -> Exit | None:
        """Returns how the command ended, or None if it still runs after `timeout` seconds.

        If nothing is reading the output of a command started here, that becomes detached.
        """
        request = build(pb.WaitProcessRequest, **self._names, timeout=to_duration(timeout))
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.exit is None:
            if self._events and not self._is_being_read(while_waiting=timeout != 0):
                request.detach, self._lets_go = not self._lets_go, True
                await self.disconnect()
            left = max(deadline - time.monotonic(), 0)
            # A reader may stop at any time, and would then hold the command back for good.
            seconds = min(left, _LOOK_SECONDS) if self._reading and self._events else left
            request.ClearField("timeout")
            if seconds < math.inf:
                request.timeout.FromTimedelta(timedelta(seconds=seconds))
            ended = ProcessInfo.from_message(await _ask(self._transport, "WaitProcess", request))
            self.exit = self.exit or ended.exit
            if seconds == left:
                break
        return self.exit

    async def resize(self, columns: int, rows: int) -> None:
        """Changes the size of the command's terminal."""
        terminal = build(pb.Terminal, columns=columns, rows=rows)
        request = pb.ResizeProcessTerminalRequest(**self._names, terminal=terminal)
        await _ask(self._transport, "ResizeProcessTerminal", request)

    async def kill(self) -> None:
        """Ends the command and all of its descendants."""
        await self.signal(_SIGKILL)

    async def write(self, data: bytes | bytearray | memoryview | str) -> bool:
        """Returns when the command has taken the data, or False if its input is closed.

        Writes that overlap come in no set order. One that is interrupted may be made in part.
        """
        data = _to_bytes(data)
        size = limits.MAX_STDIN_CHUNK_BYTES
        for start in range(0, len(data), size):
            if not await self._write(data[start : start + size], close=False):
                return False
        return True

    async def close_stdin(self) -> None:
        await self._write(b"", close=True)

    async def signal(self, number: int) -> None:
        """Signals the command's process group. SIGKILL goes to every descendant."""
        request = build(pb.SignalProcessRequest, **self._names, signal=number)
        await self._transport.call("SignalProcess", request)

    async def communicate(
        self,
        stdin: Stdin | None = None,
        *,
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
        on_gap: Callable[[int], object] | None = None,
    ) -> Result:
        """Reads the rest of the output, while it writes `stdin`, if given, and closes it."""
        captured = {"stdout": bytearray(), "stderr": bytearray()}
        sinks = {"stdout": on_stdout, "stderr": on_stderr}
        failures: list[Exception] = []
        feeding = stdin is not None and self._transport.alongside(self._feed(stdin, failures))
        try:
            async with aclosing(self.output(on_gap=on_gap)) as pieces:
                async for piece in pieces:
                    if sink := sinks[piece.stream]:
                        sink(piece.data)
                        continue
                    captured[piece.stream] += piece.data
                    if len(captured[piece.stream]) > MAX_CAPTURED_BYTES:
                        raise errors.ResourceExhaustedError(
                            f"{piece.stream} passed {MAX_CAPTURED_BYTES >> 20} MiB; "
                            f"take it as it comes, with on_{piece.stream}",
                            "OUTPUT_TOO_LARGE",
                        )
        finally:
            await self.disconnect()
            if feeding:
                feeding()
        if failures:
            raise failures[0]
        assert self.exit is not None
        return Result(
            **vars(self.exit),
            stdout_bytes=bytes(captured["stdout"]),
            stderr_bytes=bytes(captured["stderr"]),
        )

    def _is_being_read(self, while_waiting: bool) -> bool:
        reading = self._reading
        if reading is None or (while_waiting and reading.holder == _caller()):
            return False
        return time.monotonic() - reading.since < _STALLED_SECONDS

    async def _next_event(self) -> pb.ProcessEvent:
        while True:
            try:
                if self._events:
                    return await anext(self._events)
            except StopAsyncIteration:
                pass
            except errors.SkerryError as error:
                if not is_outage(error):
                    raise
            request = pb.AttachProcessRequest(
                **self._names, offset=self.offset, passive=self._is_passive
            )
            _, self._events = await self._transport.open_stream("AttachProcess", request, is_outage)

    async def _write(self, data: bytes, close: bool) -> bool:
        """A writer makes one call at a time. If that fails, its count is unknown: it is dropped."""
        try:
            writer = self._idle_writers.pop()
        except IndexError:
            writer = _Writer(str(uuid.uuid4()))
        request = pb.WriteProcessStdinRequest(
            **self._names, data=data, writer=writer.name, offset=writer.offset, close=close
        )
        response = await _ask(self._transport, "WriteProcessStdin", request)
        writer.offset = response.offset
        self._idle_writers.append(writer)
        return not response.closed

    async def _feed(self, stdin: Stdin, failures: list[Exception]) -> None:
        try:
            async with aclosing(items(self._transport, stdin)) as chunks:
                async for chunk in chunks:
                    if not await self.write(_to_bytes(chunk)):
                        return
            await self.close_stdin()
        except Exception as error:
            # Closing its input would tell the command that it had seen all of it.
            if self.exit is None:
                failures.append(error)
                with suppress(errors.SkerryError):
                    await self.kill()


class Process:
    """A command that runs in a sandbox. One thread may write to it while another reads."""

    def __init__(self, inner: AsyncProcess) -> None:
        self.id = inner.id
        self.pid = inner.pid
        self._inner = inner

    output = iterating(AsyncProcess.output)
    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    signal = blocking(AsyncProcess.signal)
    kill = blocking(AsyncProcess.kill)
    communicate = blocking(AsyncProcess.communicate)
    disconnect = blocking(AsyncProcess.disconnect)
    info = blocking(AsyncProcess.info)
    wait = blocking(AsyncProcess.wait)
    resize = blocking(AsyncProcess.resize)

    @property
    def offset(self) -> int:
        """How far the output has been read, which is where another client would continue."""
        return self._inner.offset

    @property
    def exit(self) -> Exit | None:
        """Set once the output has been read to its end, or `wait` has seen the end."""
        return self._inner.exit


def to_duration(timeout: float | None) -> timedelta | None:
    if timeout is None:
        return None
    if not 0 <= timeout <= limits.MAX_TIMEOUT_SECONDS:
        raise errors.InvalidArgumentError(
            f"timeout cannot be {timeout}; give up to {limits.MAX_TIMEOUT_SECONDS} seconds, or "
            "none for no limit"
        )
    return timedelta(microseconds=math.ceil(timeout * 1e6))


async def _ask(transport: Transport, method: str, request: Message) -> Any:
    return await transport.call_repeating(method, request, is_outage)


def _to_bytes(data: object) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview | str):
        raise errors.InvalidArgumentError(
            f"a command's input is bytes or text, not {type(data).__name__}"
        )
    return data.encode() if isinstance(data, str) else bytes(data)


def _caller() -> object:
    """The task that runs this, or else the thread."""
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:
        return threading.current_thread()
