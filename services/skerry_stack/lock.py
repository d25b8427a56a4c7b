"""One stack per home."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from skerry.errors import FailedPreconditionError
from skerry_common.layout import Layout

_WAIT_SECONDS = 20


@contextmanager
def exclusively(layout: Layout) -> Iterator[int]:
    """Every service inherits the lock, so this waits out those of a supervisor that was killed."""
    with os.fdopen(os.open(layout.home / "lock", os.O_RDONLY | os.O_CREAT, 0o600)) as lock:
        try:
            Retrying(
                retry=retry_if_exception_type(BlockingIOError),
                stop=stop_after_delay(_WAIT_SECONDS),
                wait=wait_fixed(0.05),
                reraise=True,
            )(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FailedPreconditionError(
                f"another skerry command is using {layout.home}; wait for it to finish"
            ) from None
        yield lock.fileno()
