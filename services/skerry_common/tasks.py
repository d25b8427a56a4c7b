"""Small tools for concurrency."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from skerry.errors import SkerryError

T = TypeVar("T")
_log = logging.getLogger(__name__)
_background: set[asyncio.Task[Any]] = set()


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that is neither collected early nor silent when it fails."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _background.discard(task)
    error = None if task.cancelled() else task.exception()
    if isinstance(error, SkerryError):
        _log.info("%s: %s", error.reason, error)
    elif error:
        _log.error("a task failed", exc_info=error)


async def all_settled(*work: Awaitable[object]) -> None:
    """Like `gather`, but lets everything end before it raises, so that clean-up races nothing."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


class KeyedLock:
    """One lock per key, kept only while someone holds or awaits it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def __call__(self, key: str) -> AsyncIterator[None]:
        lock = self._locks.setdefault(key, asyncio.Lock())
        async with lock:
            yield


class SingleFlight(Generic[T]):
    """Callers with the same key share one run of the work, which outlives any of them."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[T]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._running

    async def run(self, key: str, work: Callable[[], Awaitable[T]]) -> T:
        async def fly() -> T:
            try:
                return await work()
            finally:
                del self._running[key]

        if key not in self._running:
            self._running[key] = in_background(fly())
        return await asyncio.shield(self._running[key])
