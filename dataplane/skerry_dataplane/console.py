"""The end of what a VMM and its guest's serial port have printed, for explaining a failure."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from skerry.errors import printable

_TAIL_BYTES = 16 << 10
_READ_BYTES = 64 << 10
# With one read per rest, a guest that floods its console costs this process next to nothing.
_REST_SECONDS = 0.1
# A panic prints its last line only if the kernel is not going to reboot.
_HALT = re.compile(
    rb"\] (reboot: (System halted|Power down|Power off not available)|---\[ end Kernel panic)"
)
_PANIC = re.compile(r"Kernel panic - not syncing: (.*)")
_OOPS = re.compile(r"(Oops: [^[\n]*)")
_PLACE = re.compile(r"RIP: 0010:(\S+)")


class Console:
    """A named pipe, which a restarted data plane can open again and which never fills a disk."""

    def __init__(self, path: Path, on_halt: Callable[[], None]) -> None:
        if not path.exists():
            os.mkfifo(path, 0o600)
        # The VMM inherits this. As it is open for reading too, a write never raises SIGPIPE.
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._tail = b""
        self._on_halt = on_halt
        self._loop = asyncio.get_running_loop()
        self._rest = self._loop.call_soon(self._listen)

    def text(self) -> str:
        self._read()
        return self._tail.decode(errors="replace")

    def panic(self) -> str | None:
        """With the fault that led to it, and where that struck, if there was one."""
        text = self.text()
        found = [match[1] for each in (_PANIC, _OOPS, _PLACE) if (match := each.search(text))]
        return printable(", ".join(map(str.strip, found)), 200) if _PANIC.search(text) else None

    def last_line(self) -> str:
        return printable(self.text().strip().rpartition("\n")[2], 300)

    def close(self) -> None:
        self._rest.cancel()
        self._loop.remove_reader(self.descriptor)
        os.close(self.descriptor)

    def _listen(self) -> None:
        self._loop.add_reader(self.descriptor, self._on_readable)

    def _on_readable(self) -> None:
        self._read()
        if _HALT.search(self._tail):
            self._on_halt()
        self._loop.remove_reader(self.descriptor)
        self._rest = self._loop.call_later(_REST_SECONDS, self._listen)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            self._tail = (self._tail + os.read(self.descriptor, _READ_BYTES))[-_TAIL_BYTES:]
