"""Watches that collect their events here, for callers that keep no stream open."""

import os
import threading
import time
from collections import deque
from pathlib import Path

from skerry_guest.agent.acting import refuse
from skerry_guest.agent.watching import WAIT_MILLISECONDS, Watcher, event_of
from skerry_guest.protocol import Frame, Header, Refusal
from skerry_guest.stepping import Batch

MAX_WATCHES = 64
KEPT_SECONDS = 3600
# Nothing can take memory back from process 1.
_MAX_EVENTS = 16_384
# A poll ends, however fast the changes come. The kernel queues less than this many reads hold.
_MAX_READS = 256

_by_id: dict[str, "_Collector"] = {}


class _Collector:
    """Its thread has the identity of the one that made it. It covers new folders without delay."""

    def __init__(self, id: str, top: Path, recursive: bool) -> None:
        self._id = id
        self._top = top
        self._watcher = Watcher(top, recursive)
        self._events: deque[Header] = deque()
        self._lock = threading.Lock()
        self._expiry = time.monotonic() + KEPT_SECONDS
        self._is_collecting = True
        threading.Thread(target=self._collect, daemon=True).start()

    def take(self, end: bool) -> Frame:
        with self._lock:
            self._drain()
            batch = Batch()
            while self._events and not batch.is_full:
                batch.add(self._events.popleft())
            self._expiry = time.monotonic() + KEPT_SECONDS
            if end:
                self._is_collecting, self._expiry = False, 0
                _by_id.pop(self._id, None)
            return batch.frame(watch=self._id, path=str(self._top), has_more=bool(self._events))

    def _collect(self) -> None:
        while time.monotonic() < self._expiry:
            if self._is_collecting:
                self._watcher.has_news(WAIT_MILLISECONDS)
            else:
                time.sleep(WAIT_MILLISECONDS / 1000)
            with self._lock:
                self._drain()
        with self._lock:
            self._is_collecting = False
            self._watcher.close()
            _by_id.pop(self._id, None)

    def _drain(self) -> None:
        for _ in range(_MAX_READS):
            if not self._is_collecting:
                return
            try:
                for event in self._watcher.events(0):
                    self._keep(event)
            except (OSError, Refusal):
                self._keep(event_of("overflow", self._top, True))
            self._is_collecting = not self._watcher.is_over
            if not self._watcher.has_news(0):
                return

    def _keep(self, event: Header) -> None:
        if len(self._events) < _MAX_EVENTS:
            self._events.append(event)
        else:
            self._events[-1] = event_of("overflow", self._top, True)


def begin(top: Path, recursive: bool) -> Frame:
    if len(_by_id) >= MAX_WATCHES:
        fault = f"cannot be watched, as {MAX_WATCHES} watches are being polled; end one"
        raise refuse("TOO_MANY_WATCHES", str(top), fault)
    id = f"wch-{os.urandom(10).hex()}"
    _by_id[id] = _Collector(id, top, recursive)
    return Batch().frame(watch=id, path=str(top))


def poll(watch: str, end: bool) -> Frame:
    if collector := _by_id.get(watch):
        return collector.take(end)
    raise Refusal("WATCH_NOT_FOUND", f"watch {watch!r} has ended; begin another")
