"""Fitting a guest's bytes into a tool's result."""

import base64
import codecs
from typing import Literal

Encoding = Literal["utf-8", "base64"]


class Clip:
    """Keeps the start and the end of a stream, which is where its news usually is."""

    def __init__(self, max_bytes: int) -> None:
        self._half = max_bytes // 2
        self._head = self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._half :]
        self._size += len(data)

    @property
    def text(self) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        note = f"\n[{left_out} bytes left out]\n".encode() if left_out else b""
        return (self._head + note + self._tail).decode(errors="replace")


def spell(data: bytes, is_last: bool) -> tuple[str, Encoding, int]:
    """Returns a part of a file, its encoding, and its length, which ends at a whole character."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(data, final=is_last)
    except UnicodeError:
        return base64.b64encode(data).decode(), "base64", len(data)
    return text, "utf-8", len(text.encode())
