"""A command that runs in a sandbox: its input, its output and its end."""

import io
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Literal, Self

from google.protobuf.message import Message

from skerry import errors, limits
from skerry._deriving import blocking, iterating
from skerry._messages import build
from skerry._transport import Transport
from skerry.v1 import process_pb2 as pb

Stdin = bytes | str | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]

MAX_CAPTURED_BYTES = 256 << 20
_SIGKILL = 9


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Exit:
    """For a command that a signal ended, `exit_code` is 128 plus `signal`, as in a shell."""

    exit_code: int
    signal: int | None
    timed_out: bool


@dataclass(frozen=True)
class Result(Exit):
    stdout_bytes: bytes
    stderr_bytes: bytes

    @property
    def stdout(self) -> str:
        """As UTF-8 text, with U+FFFD for whatever is not."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class AsyncProcess:
    """If the connection breaks or a service restarts, it continues where it was."""

    def __init__(
        self,
        transport: Transport,
        sandbox_id: str,
        start: pb.ProcessEvent.Start,
        events: AsyncGenerator[pb.ProcessEvent, None],
    ) -> None:
        self.id = start.process
        self.pid = start.pid
        # Set once the output has been read to its end.
        self.exit: Exit | None = None
        self._transport = transport
        self._names = {"sandbox": sandbox_id, "process": self.id}
        self._events = events
        self._output_offset = 0
        self._stdin_offset = 0

    @classmethod
    async def start(cls, transport: Transport, request: pb.RunProcessRequest) -> Self:
        start, events = await _open(transport, "RunProcess", request)
        return cls(transport, request.sandbox, start, events)

    async def output(self) -> AsyncGenerator[Output, None]:
        """Yields output as it comes, until the command ends. A second call continues the first."""
        while self.exit is None:
            event = await self._next_event()
            missing = event.offset - self._output_offset
            self._output_offset = event.offset
            if missing:
                # The next read attaches again, after the gap.
                await self._events.aclose()
                raise errors.DataLossError(
                    f"{missing} bytes of output were lost while the connection was broken",
                    "OUTPUT_LOST",
                )
            if event.HasField("exit"):
                self.exit = Exit(event.exit.code, event.exit.signal or None, event.exit.timed_out)
                await self._events.aclose()
            elif data := event.stdout or event.stderr:
                self._output_offset += len(data)
                yield Output("stdout" if event.stdout else "stderr", data)

    async def write(self, data: bytes | str) -> bool:
        """Returns when the command has taken the data, or False if its input is closed."""
        data = data.encode() if isinstance(data, str) else bytes(data)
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
    ) -> Result:
        """Reads the rest of the output, while it writes `stdin`, if given, and closes it."""
        captured = {"stdout": bytearray(), "stderr": bytearray()}
        sinks = {"stdout": on_stdout, "stderr": on_stderr}
        failures: list[Exception] = []
        feeding = stdin is not None and self._transport.alongside(self._feed(stdin, failures))
        try:
            async with aclosing(self.output()) as pieces:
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
            await self._events.aclose()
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

    async def _next_event(self) -> pb.ProcessEvent:
        while True:
            try:
                return await anext(self._events)
            except StopAsyncIteration:
                pass
            except errors.SkerryError as error:
                if not _is_outage(error):
                    raise
            request = pb.AttachProcessRequest(**self._names, offset=self._output_offset)
            _, self._events = await _open(self._transport, "AttachProcess", request)

    async def _write(self, data: bytes, close: bool) -> bool:
        request = pb.WriteProcessStdinRequest(
            **self._names, data=data, offset=self._stdin_offset, close=close
        )
        response = await self._transport.repeating(
            lambda: self._transport.call("WriteProcessStdin", request), _is_outage
        )
        self._stdin_offset = response.offset
        return not response.closed

    async def _feed(self, stdin: Stdin, failures: list[Exception]) -> None:
        try:
            async with aclosing(_chunks(self._transport, stdin)) as chunks:
                async for chunk in chunks:
                    if not await self.write(chunk):
                        return
            await self.close_stdin()
        except Exception as error:
            # Closing its input would tell the command that it had seen all of it.
            if self.exit is None:
                failures.append(error)
                with suppress(errors.SkerryError):
                    await self.signal(_SIGKILL)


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
    communicate = blocking(AsyncProcess.communicate)

    @property
    def exit(self) -> Exit | None:
        """Set once the output has been read to its end."""
        return self._inner.exit


async def _open(
    transport: Transport, method: str, request: Message
) -> tuple[pb.ProcessEvent.Start, AsyncGenerator[pb.ProcessEvent, None]]:
    async def attempt() -> tuple[pb.ProcessEvent.Start, AsyncGenerator[pb.ProcessEvent, None]]:
        events = transport.stream(method, request)
        return (await anext(events)).start, events

    return await transport.repeating(attempt, _is_outage)


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, errors.UnavailableError)


async def _chunks(transport: Transport, stdin: Stdin) -> AsyncGenerator[bytes | str, None]:
    if isinstance(stdin, bytes | bytearray | str):
        yield stdin
    elif isinstance(stdin, AsyncIterable):
        async for chunk in stdin:
            yield chunk
    elif isinstance(stdin, io.IOBase):
        # Iterating a file would make a call of every line. read1 does not wait for a full buffer.
        read: Any = getattr(stdin, "read1", stdin.read)
        while chunk := await transport.off_loop(partial(read, limits.MAX_STDIN_CHUNK_BYTES)):
            yield chunk
    else:
        rest = iter(stdin)
        while (item := await transport.off_loop(lambda: next(rest, None))) is not None:
            yield item
