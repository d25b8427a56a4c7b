"""What the node and the agent agree on about jobs, which `agent/jobs.py` describes."""

import json
from typing import Any

from skerry_guest.protocol import MAX_PAYLOAD_BYTES, Frame, Header, ProtocolError

STEPS_AHEAD = 4
# A job is dropped when its node has said nothing of it for this long.
KEPT_SECONDS = 90
BATCH_ITEMS = 1000
# The names and values of one file's extended attributes.
MAX_ATTRIBUTES_BYTES = 4096


class Batch:
    """Items and their data in one payload, as a header has too little room for them."""

    def __init__(self, step_bytes: int = MAX_PAYLOAD_BYTES) -> None:
        # With this much data in an item at most, the last one cannot overfill a frame.
        self.item_bytes = step_bytes // 4
        self._room = step_bytes * 5 // 8
        self._items: list[bytes] = []
        self._data: list[bytes] = []

    @property
    def is_full(self) -> bool:
        return self._room <= 0 or len(self._items) >= BATCH_ITEMS

    def add(self, item: Header, data: bytes = b"") -> None:
        self._items.append(json.dumps(item).encode())
        self._data.append(data)
        self._room -= len(self._items[-1]) + len(data)

    def frame(self, **header: Any) -> Frame:
        items = b"[%b]" % b",".join(self._items)
        return Frame({**header, "split": len(items)}, b"".join((items, *self._data)))


def unpack(frame: Frame) -> tuple[list[Header], memoryview]:
    """Returns a batch's items, and all of their data."""
    split = frame.header.get("split")
    try:
        items = json.loads(frame.payload[:split])
    except (TypeError, ValueError, RecursionError):
        raise ProtocolError("a batch is not JSON") from None
    if not (
        isinstance(items, list)
        and len(items) <= BATCH_ITEMS
        and all(isinstance(item, dict) for item in items)
    ):
        raise ProtocolError("a batch is not a short list of objects")
    return items, memoryview(frame.payload)[split:]
