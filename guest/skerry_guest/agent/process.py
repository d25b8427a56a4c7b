"""One running or finished command: its output, its deadline and its readers."""

import asyncio
import fcntl
import os
import signal
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress

from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.output import CHUNK_BYTES, Cursor, OutputLog
from skerry_guest.agent.spawn import Child, Command
from skerry_guest.agent.stdin import Stdin
from skerry_guest.protocol import HEARTBEAT_SECONDS, Frame, Header, Refusal

# How long a reader that was cut off keeps its place, and so holds the process back.
_RECONNECT_GRACE_SECONDS = 30
MAX_DESCRIBED_LENGTH = 1024
# More than a terminal holds. A background child could keep one from ever being empty.
_TERMINAL_BYTES = 256 << 10


class Process:
    def __init__(
        self, id: str, sequence: int, command: Command, child: Child, cgroups: Cgroups
    ) -> None:
        self.id = id
        self.sequence = sequence
        self.name = command.name
        self.pid = child.handle.pid
        self.is_detached = command.detached
        self.is_listed = not command.unlisted
        self.stdin = Stdin(child.stdin, child.terminal is not None)
        self.output = OutputLog()
        self.exit: Header | None = None
        self.ended = asyncio.Event()
        self._handle = child.handle
        # Or a finished process would keep all of a large command in memory.
        self._handle.args = list(_shortened(child.argv))
        self._origin = {
            "argv": self._handle.args,
            "env": list(_shortened([f"{name}={value}" for name, value in command.env.items()])),
            "user": child.user[:MAX_DESCRIBED_LENGTH],
            "cwd": (child.cwd.rstrip("/") or "/")[:MAX_DESCRIBED_LENGTH],
            "start_seconds": int(time.time()),
        }
        self._terminal = child.terminal
        self._cgroups = cgroups
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._pipes = child.outputs
        self._is_reading = False
        self._absent: list[Cursor] = []
        self._timed_out = False
        seconds = command.timeout_seconds
        self._deadline = self._loop.call_later(seconds, self._expire) if seconds else None
        # The first reader has not attached yet, and must not miss anything.
        self._hold_place(Cursor(0))

    def describe(self) -> Header:
        return {
            **self._origin,
            "process": self.id,
            "sequence": self.sequence,
            "name": self.name,
            "pid": self.pid,
            "detached": self.is_detached,
            "terminal": self._terminal and self._terminal.size,
            "stdin_open": self.stdin.is_open,
            "retained_offset": self.output.start,
            "output_bytes": self.output.end,
            "exit": self.exit,
        }

    async def follow(self, offset: int, is_passive: bool = False) -> AsyncGenerator[Frame, None]:
        """Yields output from `offset` on, then the exit."""
        if offset > self.output.end:
            raise Refusal(
                "OFFSET_OUT_OF_RANGE",
                f"offset {offset} is past the {self.output.end} bytes that the process has written",
            )
        cursor = Cursor(offset)
        if not is_passive:
            self.output.cursors.add(cursor)
            # It is taken for a reader that has come back. Any others keep their places.
            if self._absent:
                self._give_up_on(min(self._absent, key=lambda place: abs(place.offset - offset)))
        try:
            yield Frame({"event": "start", "process": self.id, "pid": self.pid})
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
                    end = self.output.end
                    self._changed.clear()
                    alarm = self._loop.call_later(HEARTBEAT_SECONDS, self._changed.set)
                    await self._changed.wait()
                    alarm.cancel()
                    if end == self.output.end and self.exit is None:
                        yield Frame({})
        finally:
            if not is_passive:
                self._hold_place(cursor)

    def detach(self) -> None:
        self.is_detached = True
        self._give_up_on(*self._absent)

    def resize(self, columns: int, rows: int) -> None:
        if not self._terminal:
            raise Refusal("NO_TERMINAL", f"process {self.id} has no terminal; start it with one")
        self._terminal.resize(columns, rows)

    def send_signal(self, number: int) -> None:
        """SIGKILL ends the whole tree. Others go to the process group, as a terminal's would."""
        if number == signal.SIGKILL:
            self._cgroups.kill(self.id)
        # Also for SIGKILL, as root may have moved the process to another cgroup.
        if self.exit is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def finish(self, wait_status: int) -> None:
        """Takes what the pipes hold now, without waiting for background children to close them."""
        code = self._handle.returncode = os.waitstatus_to_exitcode(wait_status)
        if self._deadline:
            self._deadline.cancel()
        self.stdin.close()
        for pipe in list(self._pipes):
            if self._terminal:
                self._hang_up(pipe)
                self._terminal.close()
            else:
                self._read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        self.exit = {
            "code": code if code >= 0 else 128 - code,
            "signal": max(-code, 0),
            "timed_out": self._timed_out,
        }
        self._give_up_on(*self._absent)
        self._changed.set()
        self.ended.set()
        self._cgroups.release(self.id)

    def _hang_up(self, outer_end: int) -> None:
        """A terminal gives up what it holds a few KiB at a time."""
        limit = self.output.end + _TERMINAL_BYTES
        while self.output.end < limit and self._read(outer_end, CHUNK_BYTES):
            pass
        self._close(outer_end)

    def _expire(self) -> None:
        self._timed_out = True
        self.send_signal(signal.SIGKILL)

    def _on_readable(self, pipe: int) -> None:
        self._read(pipe, CHUNK_BYTES)
        self._regulate()

    def _read(self, pipe: int, size: int) -> bool:
        """Says whether there was anything."""
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return False
        except OSError:
            # What a terminal gives once a program has hung it up.
            data = b""
        if not data and self._terminal:
            self._loop.remove_reader(pipe)
        elif not data:
            self._close(pipe)
        # After the exit, pipes are still emptied: a background child must neither block nor die.
        elif self.exit is None:
            for start in range(0, len(data), CHUNK_BYTES):
                self.output.append(self._pipes[pipe], data[start : start + CHUNK_BYTES])
            self._changed.set()
        return bool(data)

    def _close(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        os.close(pipe)
        del self._pipes[pipe]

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
        if self.exit is None and not self.is_detached:
            self.output.cursors.add(cursor)
            self._absent.append(cursor)
            self._loop.call_later(_RECONNECT_GRACE_SECONDS, self._give_up_on, cursor)
            self._regulate()
        else:
            self._give_up_on(cursor)
            if self.exit is not None:
                self.output.trim()

    def _give_up_on(self, *cursors: Cursor) -> None:
        self._absent = [place for place in self._absent if place not in cursors]
        self.output.cursors.difference_update(cursors)
        self._regulate()


def _shortened(argv: list[str]) -> Iterator[str]:
    room = MAX_DESCRIBED_LENGTH
    for argument in argv:
        if room <= 0:
            return
        yield argument[:room]
        room -= len(argument) + 1
