"""The node's lease. Without it, a sandbox that may be running elsewhere by now reaches nothing.

The gateway times it for itself, so the fence closes whichever other process has stopped.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from skerry_common import files
from skerry_gateway.policy import Action, Opening, Policy
from skerry_gateway.refusal import Refusal


class Fence:
    def __init__(self, path: Path) -> None:
        """`path` must be gone after a reboot, when the monotonic clock begins again."""
        self.is_closed = True
        self.on_change: Callable[[], None] = lambda: None
        self._path = path
        self._end_time = 0.0
        self._timer: asyncio.TimerHandle | None = None
        with suppress(OSError, ValueError):
            self.extend(float(path.read_text()))

    def extend(self, end_time: float) -> None:
        if end_time > max(self._end_time, time.monotonic()):
            self._end_time = end_time
            if self._timer:
                self._timer.cancel()
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(end_time - time.monotonic(), self._become, True)
            self._become(False)
            # Only so that a restart of the gateway does not close the fence for a moment.
            with suppress(OSError):
                files.write_atomically(self._path, str(end_time).encode())

    def _become(self, is_closed: bool) -> None:
        if is_closed != self.is_closed:
            self.is_closed = is_closed
            self.on_change()


class Fenced(Policy):
    """It has no rules, and gives the true cause in place of advice on adding one."""

    def judge_lookup(self, name: str) -> NoReturn:
        raise _refusal()

    def judge_handshake(self, opening: Opening) -> NoReturn:
        raise _refusal()

    def judge_request(self, opening: Opening, name: str, action: Action) -> NoReturn:
        raise _refusal()

    def refusal(self, opening: Opening) -> Refusal:
        return _refusal()


def _refusal() -> Refusal:
    return Refusal(
        503,
        "its node is out of touch with the control side",
        "A sandbox that is restored when its node is lost reaches nothing meanwhile.",
        retry_seconds=5,
    )
