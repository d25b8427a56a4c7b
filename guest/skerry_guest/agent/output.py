"""A process's output, kept by offset so that a reader can continue where it was cut off."""

from collections import deque
from dataclasses import dataclass

# How far a process may run ahead of its slowest reader before it is made to wait.
WINDOW_BYTES = 256 << 10
# How much stays behind that reader, to replace what was in flight when a connection broke.
RETAINED_BYTES = 2 << 20
CHUNK_BYTES = 128 << 10
# Counted for each chunk, so that alternating one-byte writes cannot fill memory with bookkeeping.
_CHUNK_OVERHEAD_BYTES = 160


@dataclass(slots=True)
class Chunk:
    stream: str
    offset: int
    data: bytearray

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


@dataclass(eq=False)
class Cursor:
    offset: int


class OutputLog:
    """Standard output and error in the order they were read, under one running offset."""

    def __init__(self) -> None:
        self.end = 0
        self._retained_bytes = RETAINED_BYTES
        self.cursors: set[Cursor] = set()
        self._chunks: deque[Chunk] = deque()

    @property
    def start(self) -> int:
        return self._chunks[0].offset if self._chunks else self.end

    @property
    def footprint_bytes(self) -> int:
        return self.end - self.start + len(self._chunks) * _CHUNK_OVERHEAD_BYTES

    @property
    def is_full(self) -> bool:
        unread = self.end - self._slowest()
        return unread >= WINDOW_BYTES or (
            unread > 0 and self.footprint_bytes > 2 * self._retained_bytes
        )

    def retain(self, size_bytes: int) -> None:
        self._retained_bytes = size_bytes
        self.trim()

    def append(self, stream: str, data: bytes) -> None:
        last = self._chunks[-1] if self._chunks else None
        # A chunk goes as a whole, so it must be a small part of what is kept.
        room = min(CHUNK_BYTES, self._retained_bytes // 4)
        if last and last.stream == stream and len(last.data) + len(data) <= room:
            last.data += data
        else:
            self._chunks.append(Chunk(stream, self.end, bytearray(data)))
        self.end += len(data)
        self.trim()

    def trim(self) -> None:
        slowest = self._slowest()
        while self.footprint_bytes > self._retained_bytes and self._chunks[0].end <= slowest:
            self._chunks.popleft()

    def read(self, offset: int) -> Chunk | None:
        """The next piece at `offset`, or at the oldest byte kept if that is later."""
        found = None
        for chunk in reversed(self._chunks):
            if chunk.end <= offset:
                break
            found = chunk
        if found is None:
            return None
        start = max(offset, found.offset)
        return Chunk(found.stream, start, found.data[start - found.offset :])

    def _slowest(self) -> int:
        return min((cursor.offset for cursor in self.cursors), default=self.end)
