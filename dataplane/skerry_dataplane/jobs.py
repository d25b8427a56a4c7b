"""The node's end of a job in the guest, which `skerry_guest.agent.jobs` describes."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from skerry.errors import SkerryError
from skerry_common.tasks import in_background
from skerry_dataplane.calls import explaining, opened, receive, tell
from skerry_dataplane.machine import Machine
from skerry_guest.protocol import (
    HEARTBEAT_SECONDS,
    MAX_PAYLOAD_BYTES,
    Connection,
    Frame,
    Header,
    ProtocolError,
)
from skerry_guest.stepping import KEPT_SECONDS, STEPS_AHEAD

_SILENCE_SECONDS = 3 * HEARTBEAT_SECONDS
# However fast a guest sends heartbeats or hangs up, it cannot keep this process busy.
_PAUSE_SECONDS = 0.02
# A transfer holds several steps in the guest's memory, so only a few at once get large ones.
_MAX_LARGE = 4
_SMALL_STEP_BYTES = 64 << 10
_with_large_steps: set["Job"] = set()


class Job:
    def __init__(self, machine: Machine, id: str, resources: AsyncExitStack) -> None:
        self.is_done = False
        self.is_stream = False
        self.step_bytes = _SMALL_STEP_BYTES
        self._machine = machine
        self._id = id
        self._resources = resources
        self._connection: Connection | None = None
        self._unanswered: deque[Frame] = deque()
        self._steps = 0

    def ask_for_large_steps(self) -> None:
        if sum(job._machine is self._machine for job in _with_large_steps) < _MAX_LARGE:
            _with_large_steps.add(self)
            self.step_bytes = MAX_PAYLOAD_BYTES

    async def begin(self, request: Header) -> Frame:
        await self._send(Frame({**request, "step_bytes": self.step_bytes}))
        return await self._receive()

    async def pull(self) -> AsyncGenerator[Frame, None]:
        """Yields the rest of the answers of a job that needs no input."""
        while not self.is_done:
            self.is_stream = True
            while len(self._unanswered) < STEPS_AHEAD:
                await self._send(Frame({}))
            yield await self._receive()

    async def push(self, step: Frame) -> None:
        """Gives a job its next input, and waits only if the guest has fallen behind."""
        if len(self._unanswered) == STEPS_AHEAD:
            await self._receive()
        if self.is_done:
            raise ProtocolError("it ended a transfer early")
        await self._send(step)

    async def finish(self) -> Frame:
        while True:
            answer = await self._receive()
            if self.is_done != (not self._unanswered):
                raise ProtocolError("it did not end a transfer where it was told to")
            if self.is_done:
                return answer

    async def _send(self, step: Frame) -> None:
        self._unanswered.append(Frame({**step.header, "step": self._steps}, step.payload))
        self._steps += 1
        await self._transmit(self._unanswered[-1])

    async def _transmit(self, step: Frame) -> None:
        if self._connection:
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await self._connection.send(step.header, step.payload)
            except OSError:
                self._connection = None

    async def _receive(self) -> Frame:
        while not (frame := await self._next_frame()).header:
            await asyncio.sleep(_PAUSE_SECONDS)
        self._unanswered.popleft()
        self.is_done = frame.header.get("done") is True
        return frame

    async def _next_frame(self) -> Frame:
        if self._connection:
            with suppress(OSError):
                async with asyncio.timeout(_SILENCE_SECONDS):
                    return await receive(self._connection)
            await asyncio.sleep(_PAUSE_SECONDS)
        await self._resources.aclose()
        oldest, *rest = self._unanswered
        request = Frame({**oldest.header, "call": "job", "job": self._id}, oldest.payload)
        self._connection, frame = await self._resources.enter_async_context(
            opened(self._machine, request)
        )
        for step in rest:
            await self._transmit(step)
        return frame


@asynccontextmanager
async def running(
    machine: Machine, id: str, *, outlives_caller: bool = False
) -> AsyncIterator[Job]:
    """A job that has not ended when the block does is undone, unless it `outlives_caller`."""
    keeper = in_background(_keep(machine, id))
    with explaining(machine):
        async with AsyncExitStack() as resources:
            job = Job(machine, id, resources)
            try:
                yield job
            finally:
                keeper.cancel()
                _with_large_steps.discard(job)
                # The guest cannot tell by itself that a stream's last answers have arrived.
                if job.is_stream or not (job.is_done or outlives_caller):
                    in_background(_abandon(machine, id))


async def _keep(machine: Machine, id: str) -> None:
    """A caller may stall for as long as it likes."""
    while True:
        await asyncio.sleep(KEPT_SECONDS / 4)
        with suppress(SkerryError):
            await tell(machine, Frame({"call": "keep_job", "job": id}))


async def _abandon(machine: Machine, id: str) -> None:
    with suppress(SkerryError, TimeoutError):
        async with asyncio.timeout(KEPT_SECONDS):
            await tell(machine, Frame({"call": "abandon_job", "job": id}))
