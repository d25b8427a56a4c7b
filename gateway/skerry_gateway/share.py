"""A sandbox's share of the event loop: deficit round robin over the time that its tasks run.

A sandbox that is alone loses nothing by it. One that floods waits a turn of the loop for each
quantum that it has used, and its neighbours run in those turns.
"""

import asyncio
import logging
import traceback
from collections.abc import Coroutine, Generator
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skerry_gateway.streams import SocketStream

_QUANTUM_SECONDS = 0.002

_log = logging.getLogger(__name__)


class Share:
    def __init__(self) -> None:
        self.streams: set[SocketStream] = set()
        self.debt_seconds = 0.0
        self.step_began = 0.0
        self._tasks: set[asyncio.Task[None]] = set()
        self._queue = asyncio.Lock()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(_Metered(work, self))
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def turn(self) -> None:
        """Every loop that a peer can drive passes through here."""
        if self.debt_seconds + perf_counter() - self.step_began > _QUANTUM_SECONDS:
            async with self._queue:
                await asyncio.sleep(0)
                while self.debt_seconds > _QUANTUM_SECONDS:
                    self.debt_seconds -= _QUANTUM_SECONDS
                    await asyncio.sleep(0)
                self.debt_seconds = 0

    def end(self) -> None:
        for task in self._tasks:
            task.cancel()
        for stream in list(self.streams):
            stream.abort()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, OSError):
            # Its message is left out, as it may quote a header.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("Traceback of an unexpected %s:\n%s", type(error).__name__, frames)


class _Metered(Coroutine[Any, Any, None]):
    def __init__(self, work: Coroutine[Any, Any, None], share: Share) -> None:
        self._work = work
        self._share = share

    def send(self, value: Any) -> Any:
        share = self._share
        share.step_began = perf_counter()
        try:
            return self._work.send(value)
        finally:
            share.debt_seconds += perf_counter() - share.step_began

    def throw(self, *error: Any) -> Any:
        self._share.step_began = perf_counter()
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any, None]:
        return self._work.__await__()
