"""One running or finished command: its pipes, its deadline and its readers."""

import asyncio
import fcntl
import os
import signal
from collections.abc import AsyncGenerator
from contextlib import suppress

from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.output import CHUNK_BYTES, Cursor, OutputLog
from skerry_guest.agent.spawn import Child
from skerry_guest.protocol import HEARTBEAT_SECONDS, Frame, Header, Refusal

# How long a reader that was cut off keeps its place, and so holds the process back.
_RECONNECT_GRACE_SECONDS = 30


class Process:
    def __init__(self, id: str, child: Child, cgroups: Cgroups, timeout_seconds: float) -> None:
        self.id = id
        self.pid = child.handle.pid
        self.output = OutputLog()
        self.exit: Header | None = None
        self._handle = child.handle
        self._cgroups = cgroups
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._pipes = {child.stdout: "stdout", child.stderr: "stderr"}
        self._is_reading = False
        self._absent: set[Cursor] = set()
        self._stdin: int | None = child.stdin
        self._stdin_offset = 0
        self._stdin_turn = asyncio.Lock()
        self._stdin_ready = asyncio.Event()
        self._timed_out = False
        self._deadline = (
            self._loop.call_later(timeout_seconds, self._expire) if timeout_seconds else None
        )
        # The first reader has not attached yet, and must not miss anything.
        self._hold_place(Cursor(0))
        self._regulate()

    async def follow(self, offset: int) -> AsyncGenerator[Frame, None]:
        """Yields output from `offset` on, then the exit."""
        if offset > self.output.end:
            raise Refusal(
                "OFFSET_OUT_OF_RANGE",
                f"offset {offset} is past the {self.output.end} bytes that the process has written",
            )
        cursor = Cursor(offset)
        self.output.cursors -= self._absent
        self._absent.clear()
        self.output.cursors.add(cursor)
        try:
            yield Frame({"event": "start", "pid": self.pid})
            while True:
                self._regulate()
                if chunk := self.output.read(cursor.offset):
                    header = {"event": chunk.stream, "offset": chunk.offset}
                    yield Frame(header, bytes(chunk.data))
                    cursor.offset = chunk.end
                elif self.exit is not None:
                    yield Frame({"event": "exit", "offset": self.output.end, **self.exit})
                    return
                else:
                    self._changed.clear()
                    alarm = self._loop.call_later(HEARTBEAT_SECONDS, self._changed.set)
                    await self._changed.wait()
                    alarm.cancel()
                    if cursor.offset == self.output.end and self.exit is None:
                        yield Frame({})
        finally:
            self._hold_place(cursor)

    async def write_stdin(self, data: bytes, offset: int | None, close: bool) -> Header:
        """Writes what lies past the bytes already taken, so a repeated call writes nothing."""
        async with self._stdin_turn:
            taken = 0 if offset is None else self._stdin_offset - offset
            if taken < 0 and self._stdin is not None:
                raise Refusal(
                    "OFFSET_OUT_OF_RANGE",
                    f"offset {offset} is past the {self._stdin_offset} bytes written so far",
                )
            rest = memoryview(data)[taken:]
            while rest and self._stdin is not None:
                try:
                    written = os.write(self._stdin, rest)
                    self._stdin_offset += written
                    rest = rest[written:]
                except BlockingIOError:
                    await self._stdin_writable(self._stdin)
                except BrokenPipeError:
                    self._close_stdin()
            if close:
                self._close_stdin()
            return {"offset": self._stdin_offset, "closed": self._stdin is None}

    def send_signal(self, number: int) -> None:
        """SIGKILL ends the whole tree. Others go to the process group, as a terminal's would."""
        if number == signal.SIGKILL:
            self._cgroups.kill(self.id)
        elif self.exit is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def finish(self, wait_status: int) -> None:
        """Takes what the pipes hold now, without waiting for background children to close them."""
        code = self._handle.returncode = os.waitstatus_to_exitcode(wait_status)
        if self._deadline:
            self._deadline.cancel()
        self._close_stdin()
        for pipe in list(self._pipes):
            self._read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        self.exit = {
            "code": code if code >= 0 else 128 - code,
            "signal": max(-code, 0),
            "timed_out": self._timed_out,
        }
        self._regulate()
        self._changed.set()
        self._cgroups.release(self.id)

    def _expire(self) -> None:
        self._timed_out = True
        self._cgroups.kill(self.id)

    def _on_readable(self, pipe: int) -> None:
        self._read(pipe, CHUNK_BYTES)
        self._regulate()

    def _read(self, pipe: int, size: int) -> None:
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(pipe)
            os.close(pipe)
            del self._pipes[pipe]
        # After the exit, pipes are still emptied: a background child must neither block nor die.
        elif self.exit is None:
            for start in range(0, len(data), CHUNK_BYTES):
                self.output.append(self._pipes[pipe], data[start : start + CHUNK_BYTES])
            self._changed.set()

    def _regulate(self) -> None:
        should_read = self.exit is not None or not self.output.is_full
        if should_read == self._is_reading:
            return
        self._is_reading = should_read
        for pipe in self._pipes:
            if should_read:
                self._loop.add_reader(pipe, self._on_readable, pipe)
            else:
                self._loop.remove_reader(pipe)

    def _hold_place(self, cursor: Cursor) -> None:
        if self.exit is None:
            self.output.cursors.add(cursor)
            self._absent.add(cursor)
            self._loop.call_later(_RECONNECT_GRACE_SECONDS, self._give_up_on, cursor)
        else:
            self.output.cursors.discard(cursor)

    def _give_up_on(self, cursor: Cursor) -> None:
        self._absent.discard(cursor)
        self.output.cursors.discard(cursor)
        self._regulate()

    async def _stdin_writable(self, pipe: int) -> None:
        self._stdin_ready.clear()
        self._loop.add_writer(pipe, self._stdin_ready.set)
        try:
            await self._stdin_ready.wait()
        finally:
            if self._stdin is not None:
                self._loop.remove_writer(pipe)

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            self._loop.remove_writer(self._stdin)
            os.close(self._stdin)
            self._stdin = None
            self._stdin_ready.set()
