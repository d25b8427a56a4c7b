"""A build's log. It keeps its end, and holds only text that cannot drive a terminal."""

import asyncio
import codecs
import re
from collections import deque

from skerry_services.api.builds.limits import LOG_KEPT_MIB
from skerry_store import builds
from skerry_store.database import Database

_PIECE_LENGTH = 1 << 16
_TAIL_LENGTH, _TAIL_LINES = 4000, 20
# What a row costs besides its text, so that a trickle of output is bounded too.
_ROW_BYTES = 64
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Log:
    def __init__(self, database: Database, build_id: str) -> None:
        self._database = database
        self._build_id = build_id
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""
        self._tail = ""
        self._is_in_line = False
        self._sequence = 0
        self._kept: deque[int] = deque()
        self._kept_bytes = 0
        self._flushing = asyncio.Lock()

    @property
    def tail(self) -> str:
        """The end of what has been written since the last title."""
        return "\n".join(self._tail.strip("\n").split("\n")[-_TAIL_LINES:])

    def title(self, text: str) -> None:
        self.note(f"==> {text}")
        self._tail = ""

    def note(self, text: str) -> None:
        self._pending += "\n" * self._is_in_line + _UNPRINTABLE.sub("", text) + "\n"
        self._is_in_line = False

    async def write(self, output: bytes) -> None:
        """A command that prints faster than this can be stored is held back."""
        text = _UNPRINTABLE.sub("", re.sub(r"\r+\n?", "\n", self._decoder.decode(output)))
        if text:
            self._pending += text
            self._tail = (self._tail + text)[-_TAIL_LENGTH:]
            self._is_in_line = not text.endswith("\n")
        if len(self._pending) >= _PIECE_LENGTH:
            await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            while text := self._pending[:_PIECE_LENGTH]:
                await builds.append_log(self._database, self._build_id, self._sequence + 1, text)
                self._sequence, self._pending = self._sequence + 1, self._pending[len(text) :]
                self._kept.append(len(text.encode()) + _ROW_BYTES)
                self._kept_bytes += self._kept[-1]
            if self._kept_bytes > LOG_KEPT_MIB << 20:
                while self._kept_bytes > LOG_KEPT_MIB << 20:
                    self._kept_bytes -= self._kept.popleft()
                through = self._sequence - len(self._kept)
                await builds.trim_log(self._database, self._build_id, through)
