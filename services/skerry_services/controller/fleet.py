"""The nodes that are connected now, and commands to them."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from skerry import errors
from skerry.internal.v1 import controller_pb2 as pb
from skerry_common import telemetry
from skerry_common.calling import RESTART_SECONDS
from skerry_common.tasks import wait_for_event
from skerry_services.controller.placement import Candidate

T = TypeVar("T")

_PASSING = ("NODE_DISCONNECTED", "SERVICE_DOWN", "DATABASE_DOWN", "INTERRUPTED")


class NodeLostError(errors.UnavailableError):
    """The stream ended with a command unanswered. It can be sent again if the node returns."""


def _away(name: str, kind: type[errors.SkerryError] = NodeLostError) -> errors.SkerryError:
    return kind(f"node {name} is not connected; see `skerry status`", "NODE_DISCONNECTED")


def is_away(error: BaseException) -> bool:
    return getattr(error, "reason", "") == "NODE_DISCONNECTED" and not isinstance(
        error, NodeLostError
    )


def is_passing(error: BaseException) -> bool:
    """Whether it says only that something was restarting, and not how the step ended."""
    return isinstance(error, errors.SkerryError) and error.reason in _PASSING


class Session:
    """One stream from one node."""

    def __init__(self, hello: pb.Hello, on_release: Callable[[], object]) -> None:
        self.node = hello.node
        self.fingerprint = hello.fingerprint
        # Its sandboxes are being suspended, so that it can stop.
        self.is_leaving = False
        # None ends the stream. There is at most one command per sandbox in it.
        self.outbox: asyncio.Queue[pb.Command | None] = asyncio.Queue()
        # Oldest first.
        self.slots = {slot.id: slot for slot in hello.slots}
        self._on_release = on_release
        self._templates = {template.name: template.disk_mib for template in hello.templates}
        self._memory_mib: dict[str, int] = {}
        self._used_memory_mib = 0
        self._sequence = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[pb.CommandResult]] = {}
        self._is_closed = False

    def candidate(self, sandbox_id: str) -> Candidate:
        """Whatever that sandbox has here counts as free, as a new VM would take its place."""
        node = self.node
        free_mib = node.memory_mib - self._used_memory_mib + self._memory_mib.get(sandbox_id, 0)
        return Candidate(
            node.name,
            node.vcpus,
            node.memory_mib,
            node.disk_mib,
            free_mib,
            self._templates,
            self.fingerprint,
        )

    def reserve(self, sandbox_id: str, memory_mib: int) -> None:
        self._used_memory_mib += memory_mib - self._memory_mib.get(sandbox_id, 0)
        self._memory_mib[sandbox_id] = memory_mib

    def release(self, sandbox_id: str) -> None:
        self._used_memory_mib -= self._memory_mib.pop(sandbox_id, 0)
        self._on_release()

    async def send(self, command: pb.Command) -> pb.CommandResult:
        if self._is_closed:
            raise _away(self.node.name)
        command.sequence = next(self._sequence)
        command.trace_context.update(telemetry.outgoing_context())
        answer = self._awaited[command.sequence] = asyncio.get_running_loop().create_future()
        sent_ns = time.time_ns()
        self.outbox.put_nowait(command)
        try:
            result: pb.CommandResult = await answer
        finally:
            del self._awaited[command.sequence]
        telemetry.absorb(result.trace, sent_ns)
        if result.HasField("failure"):
            failure = result.failure
            raise errors.from_parts(failure.code, failure.reason, errors.printable(failure.message))
        return result

    def deliver(self, result: pb.CommandResult) -> None:
        answer = self._awaited.get(result.sequence)
        if answer and not answer.done():
            answer.set_result(result)

    def close(self) -> None:
        self._is_closed = True
        self.outbox.put_nowait(None)
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_exception(_away(self.node.name))


class Fleet:
    """Lookups wait a little for a node, so that a restart on either side fails no call."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._arrival = asyncio.Event()
        self._more_room = asyncio.Event()

    def add(self, session: Session) -> None:
        self._sessions[session.node.name] = session
        self._arrival.set()
        self.note_more_room()

    def note_more_room(self) -> None:
        self._more_room.set()
        self._more_room = asyncio.Event()

    async def wait_for_more_room(self, at_most_seconds: float) -> None:
        await wait_for_event(self._more_room, at_most_seconds)

    def drop(self, name: str) -> None:
        if session := self._sessions.pop(name, None):
            session.close()

    def get(self, name: str) -> Session | None:
        return self._sessions.get(name)

    def connected(self) -> list[Session]:
        return list(self._sessions.values())

    async def session(self, name: str) -> Session:
        session = await self._patiently(lambda: self.get(name))
        if session is None:
            raise _away(name, errors.UnavailableError)
        return session

    async def sessions(self) -> dict[str, Session]:
        return await self._patiently(lambda: self._sessions)

    async def _patiently(self, look: Callable[[], T]) -> T:
        with suppress(TimeoutError):
            async with asyncio.timeout(RESTART_SECONDS):
                while not look():
                    self._arrival.clear()
                    await self._arrival.wait()
        return look()
