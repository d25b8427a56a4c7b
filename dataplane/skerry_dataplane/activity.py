"""Whether a machine is in use, and whether it is paused. Both are kept in its jail's folder, for
the data plane that adopts it.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from skerry.errors import FailedPreconditionError
from skerry_common.calling import NOT_AWAKE
from skerry_dataplane.jail import Jail


class Activity:
    def __init__(self, jail: Jail) -> None:
        self._id = jail.machine_id
        self._last_used = jail.folder / "last-used"
        self._paused = jail.folder / "paused"
        self._calls = 0
        self.is_paused = self._paused.exists()
        if not self._last_used.exists():
            self._last_used.touch()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._calls else max(time.time() - self._last_used.stat().st_mtime, 0)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For a caller's call. The API resumes a paused sandbox, and then makes the call again."""
        if self.is_paused:
            raise FailedPreconditionError(f"sandbox {self._id} is paused", NOT_AWAKE)
        self._calls += 1
        self.touch()
        try:
            yield
        finally:
            self._calls -= 1
            self.touch()

    def touch(self, seconds_ago: float = 0) -> None:
        """It never makes the file: a call may end just as the jail is being removed."""
        with suppress(OSError):
            os.utime(self._last_used, (time.time() - seconds_ago,) * 2)

    def mark_paused(self, is_paused: bool) -> None:
        if is_paused:
            self._paused.touch()
        else:
            self._paused.unlink(missing_ok=True)
        self.is_paused = is_paused
