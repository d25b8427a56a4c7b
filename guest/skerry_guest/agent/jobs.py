"""Work on files, done in numbered steps so that a cut connection loses and repeats nothing.

A job is a generator. It is sent each of the node's frames, and yields the answer. The node may be
`STEPS_AHEAD` steps ahead, and after a cut it sends again the ones that it has no answer to. Each
job has a thread of its own, which has the user's identity, and in which a slow disk holds up
nothing else.
"""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from skerry_guest.agent.acting import explain
from skerry_guest.protocol import Connection, Frame, Refusal
from skerry_guest.stepping import KEPT_SECONDS, STEPS_AHEAD

# What it returns is its last answer.
Steps = Generator[Frame, Frame, Frame]

MAX_RUNNING = 128
_MAX_FINISHED = 256
_MAX_FINISHED_BYTES = 8 << 20
# Less than the node waits for a first answer.
_HEARTBEAT_SECONDS = 2


class _Job:
    def __init__(self, steps: Steps, path: str, on_finish: Callable[[], object]) -> None:
        self.connection: Connection | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self._steps = steps
        self._path = path
        self._on_finish = on_finish
        self._thread = ThreadPoolExecutor(1)
        self._answers: dict[int, asyncio.Future[Frame]] = {}
        self._taken = 0
        self._is_over = False

    @property
    def footprint_bytes(self) -> int:
        answers = self._answers.values()
        return sum(len(answer.result().payload) for answer in answers if answer.done())

    @property
    def is_stream(self) -> bool:
        """Whether it has data in answers that the node takes only as fast as its caller reads."""
        return self._taken > 1 and self.footprint_bytes > 0

    def answer(self, step: Frame) -> asyncio.Future[Frame] | None:
        """There is none to a step past the end."""
        index = step.header["step"]
        if index == self._taken and not self._is_over:
            loop = asyncio.get_running_loop()
            self._answers[index] = loop.run_in_executor(self._thread, self._take, step)
            self._answers[index].add_done_callback(self._notice_end)
            self._answers.pop(index - STEPS_AHEAD, None)
            self._taken += 1
        return self._answers.get(index)

    def stop(self) -> None:
        """The generator tidies up in its own thread, after the step that it may be in."""
        if not self._is_over:
            self._is_over = True
            closing = asyncio.get_running_loop().run_in_executor(self._thread, self._steps.close)
            closing.add_done_callback(lambda _: self._on_finish())
            self._thread.shutdown(wait=False)

    def _take(self, step: Frame) -> Frame:
        try:
            return self._steps.send(step) if step.header["step"] else next(self._steps)
        except StopIteration as end:
            last: Frame = end.value or Frame({})
            return Frame({**last.header, "done": True}, last.payload)
        except Exception as error:
            refusal = explain(error, self._path)
            return Frame({"error": refusal.reason, "message": str(refusal), "done": True})

    def _notice_end(self, answer: asyncio.Future[Frame]) -> None:
        if answer.result().header.get("done") and not self._is_over:
            self._is_over = True
            self._thread.shutdown(wait=False)
            self._on_finish()


class Jobs:
    def __init__(self, begin: Callable[[Frame], Steps]) -> None:
        self._begin = begin
        self._by_id: dict[str, _Job] = {}
        self._running = 0
        # Finished streams. They count as running until the node lets go of them.
        self._awaited: set[str] = set()
        # The footprint by id, oldest first.
        self._finished: dict[str, int] = {}

    async def serve(self, step: Frame, connection: Connection) -> None:
        """The node hangs up first. Closing on steps unread could lose it the last answers."""
        id = step.header["job"]
        job = self._by_id.get(id) or self._start(id, step)
        if job.connection:
            # The guest is not told when a snapshot cuts a connection.
            job.connection.abort()
        job.connection = connection
        try:
            while True:
                self._renew(id)
                if answer := job.answer(step):
                    while not (await asyncio.wait([answer], timeout=_HEARTBEAT_SECONDS))[0]:
                        await connection.send({})
                    frame = answer.result()
                    await connection.send({**frame.header, "step": True}, frame.payload)
                step = await connection.receive()
        finally:
            if job.connection is connection:
                job.connection = None

    async def keep(self, request: Frame, connection: Connection) -> None:
        self._renew(request.header["job"])
        await connection.send({})

    async def abandon(self, request: Frame, connection: Connection) -> None:
        self._forget(request.header["job"])
        await connection.send({})

    def _start(self, id: str, first: Frame) -> _Job:
        if first.header["step"]:
            raise Refusal("TRANSFER_LOST", "the sandbox gave up waiting for this call; try again")
        if self._running + len(self._awaited) >= MAX_RUNNING:
            raise Refusal(
                "TOO_MANY_FILE_CALLS",
                f"the sandbox already has {MAX_RUNNING} file calls and watches; let some end",
            )
        job = _Job(self._begin(first), first.header["path"], lambda: self._retire(id))
        # If no thread can be started, nothing has been recorded.
        job.answer(first)
        self._by_id[id] = job
        self._running += 1
        return job

    def _renew(self, id: str) -> None:
        if job := self._by_id.get(id):
            if job.expiry:
                job.expiry.cancel()
            job.expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._expire, id)

    def _expire(self, id: str) -> None:
        if connection := self._by_id[id].connection:
            connection.abort()
        self._forget(id)

    def _retire(self, id: str) -> None:
        self._running -= 1
        if job := self._by_id.get(id):
            if job.is_stream:
                self._awaited.add(id)
            else:
                self._finished[id] = job.footprint_bytes
        while len(self._finished) > _MAX_FINISHED:
            self._forget(next(iter(self._finished)))
        while sum(self._finished.values()) > _MAX_FINISHED_BYTES:
            # These are safe to do again, which a change is not.
            self._forget(next(each for each, size in self._finished.items() if size))

    def _forget(self, id: str) -> None:
        self._awaited.discard(id)
        self._finished.pop(id, None)
        if job := self._by_id.pop(id, None):
            job.stop()
            if job.expiry:
                job.expiry.cancel()
