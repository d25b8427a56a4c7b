"""The memory that all callers share for JSON that is still arriving.

Much of it is read before its key or token is judged, and a little gzip can stand for a lot.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skerry.errors import ResourceExhaustedError
from skerry_services.e2b import limits


class _Room:
    def __init__(self) -> None:
        self._used_bytes = 0

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Yields a function to tell how much is now held. A small body is never refused."""
        own_bytes = 0

        def hold(size: int) -> None:
            nonlocal own_bytes
            wanted = size if size > limits.SMALL_JSON_BYTES else 0
            if self._used_bytes - own_bytes + wanted > limits.ALL_JSON_BYTES:
                raise ResourceExhaustedError(
                    "too many large bodies are arriving at once; try again shortly"
                )
            self._used_bytes += wanted - own_bytes
            own_bytes = wanted

        try:
            yield hold
        finally:
            hold(0)


holding = _Room().holding
