"""The nodes that are connected now, and commands to them."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from skerry import errors
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1.common_pb2 import DISK_PRESSURE_UNSPECIFIED
from skerry_common import ids, telemetry
from skerry_common.calling import RESTART_SECONDS
from skerry_common.layout import SNAPSHOT_PREFIX
from skerry_common.tasks import wait_for_event
from skerry_services.controller import placement
from skerry_services.controller.index import Holders, Index
from skerry_services.controller.placement import Candidate, Need
from skerry_services.controller.waiting import Waiting

# A kind of slot, and whether they are warm.
Shelf = tuple[bytes, bool]

# Any more that a node says it holds count for nothing here, and are left for it to evict.
_MAX_HELD = 100_000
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
    """One stream from one node. While it is in a fleet, it keeps that fleet's indexes true."""

    def __init__(self, hello: pb.Hello) -> None:
        self.node = hello.node
        self.fingerprint = hello.fingerprint
        # None ends the stream. There is at most one command per sandbox in it.
        self.outbox: asyncio.Queue[pb.Command | None] = asyncio.Queue()
        self.slots: dict[str, pb.Slot] = {}
        self._shelves: dict[Shelf, dict[str, pb.Slot]] = {}
        self._snapshots: set[str] = set()
        self._fleet: Fleet | None = None
        self._is_leaving = False
        self._templates = {template.name: template.disk_mib for template in hello.templates}
        self._memory_mib: dict[str, int] = {}
        self._used_memory_mib = 0
        self._sequence = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[pb.CommandResult]] = {}
        self._is_closed = False
        self.note_load(hello.load)
        for slot in hello.slots:
            self.add_slot(slot)

    @property
    def is_leaving(self) -> bool:
        """It is given no sandbox that it does not have already, and its slots are not offered."""
        return self._is_leaving

    @is_leaving.setter
    def is_leaving(self, is_leaving: bool) -> None:
        if is_leaving != self._is_leaving:
            self._is_leaving = is_leaving
            self._publish(may_have_room=not is_leaving)

    def candidate_for_own(self, sandbox_id: str) -> Candidate:
        """The sandbox's memory counts as free, as a new VM would take its place.

        There is no other node to prefer, so the disk is left to this one, which knows it best.
        """
        return replace(
            self.candidate,
            free_memory_mib=self.candidate.free_memory_mib + self._memory_mib.get(sandbox_id, 0),
            is_leaving=False,
            disk_pressure=DISK_PRESSURE_UNSPECIFIED,
        )

    def reserve(self, sandbox_id: str, memory_mib: int) -> None:
        if more_mib := memory_mib - self._memory_mib.get(sandbox_id, 0):
            self._memory_mib[sandbox_id] = memory_mib
            self._used_memory_mib += more_mib
            self._publish(may_have_room=more_mib < 0)

    def release(self, sandbox_id: str) -> None:
        self.reserve(sandbox_id, 0)
        self._memory_mib.pop(sandbox_id, None)

    @contextmanager
    def reserving(self, sandbox_id: str, memory_mib: int) -> Iterator[None]:
        """If the block fails, the sandbox is left with the memory that it had here, if any."""
        earlier_mib = self._memory_mib.get(sandbox_id)
        self.reserve(sandbox_id, memory_mib)
        try:
            yield
        except BaseException:
            # Its VM may have ended meanwhile.
            if earlier_mib and sandbox_id in self._memory_mib:
                self.reserve(sandbox_id, earlier_mib)
            else:
                self.release(sandbox_id)
            raise

    def note_load(self, load: pb.Load) -> None:
        for id in self._snapshots.intersection(load.snapshots_lost):
            self._snapshots.remove(id)
            if self._fleet:
                self._fleet.index.snapshots.remove(id, self.node.name)
        for id in load.snapshots_gained:
            if ids.has_form(SNAPSHOT_PREFIX, id) and len(self._snapshots) < _MAX_HELD:
                self._snapshots.add(id)
                if self._fleet:
                    self._fleet.index.snapshots.add(id, self.node.name)
        self._load = load
        self._publish(may_have_room=True)

    def add_slot(self, slot: pb.Slot) -> None:
        self.remove_slot(slot.id)
        shelf = _shelf(slot.kind, slot.is_warm)
        self.slots[slot.id] = self._shelves.setdefault(shelf, {})[slot.id] = slot
        if self._fleet:
            self._fleet.shelves.add(shelf, self.node.name)
            self._fleet.restocked.add(self)

    def remove_slot(self, id: str) -> pb.Slot | None:
        if slot := self.slots.pop(id, None):
            shelf = _shelf(slot.kind, slot.is_warm)
            del self._shelves[shelf][id]
            if not self._shelves[shelf]:
                del self._shelves[shelf]
                if self._fleet:
                    self._fleet.shelves.remove(shelf, self.node.name)
            if self._fleet:
                self._fleet.restocked.add(self)
        return slot

    def slots_on(self, shelf: Shelf) -> Iterator[pb.Slot]:
        """Oldest first."""
        return iter(self._shelves[shelf].values())

    def enter(self, fleet: "Fleet") -> None:
        self._fleet = fleet
        for id in self._snapshots:
            fleet.index.snapshots.add(id, self.node.name)
        for shelf in self._shelves:
            fleet.shelves.add(shelf, self.node.name)
        fleet.restocked.add(self)
        self._publish(may_have_room=True)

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
        if fleet := self._fleet:
            self._fleet = None
            fleet.index.remove(self.node.name)
            for id in self._snapshots:
                fleet.index.snapshots.remove(id, self.node.name)
            for shelf in self._shelves:
                fleet.shelves.remove(shelf, self.node.name)
            fleet.restocked.discard(self)

    def _publish(self, *, may_have_room: bool) -> None:
        node = self.node
        self.candidate: Candidate = Candidate(
            node.name,
            node.vcpus,
            node.memory_mib,
            node.disk_mib,
            node.memory_mib - self._used_memory_mib,
            self._templates,
            self.fingerprint,
            self._is_leaving,
            self._load.cpu_percent,
            self._load.free_disk_mib,
            self._load.disk_pressure,
            self._snapshots,
        )
        if self._fleet:
            self._fleet.index.put(self.candidate)
            if may_have_room:
                self._fleet.waiting.note_more_room(self.candidate)


class Fleet:
    """Lookups wait a little for a node, so that a restart on either side fails no call."""

    def __init__(self) -> None:
        self.index = Index()
        self.waiting = Waiting()
        self.shelves = Holders[Shelf]()
        # Those whose slots have changed since their count was recorded.
        self.restocked: set[Session] = set()
        self._sessions: dict[str, Session] = {}
        # By node that is away: until when it may only be restarting, or finding a new leader.
        self._due: dict[str, float] = {}
        self._arrival = asyncio.Event()

    def expect(self, names: Iterable[str]) -> None:
        self._due |= dict.fromkeys(names, time.monotonic() + RESTART_SECONDS)

    def add(self, session: Session) -> None:
        self.drop(session.node.name)
        self._sessions[session.node.name] = session
        self._due.pop(session.node.name, None)
        session.enter(self)
        self._arrival.set()

    def choose(self, need: Need) -> Session:
        """Only a need that no node could ever meet has them all looked at, to say why."""
        nodes = self.index.shortlist(need) or [each.candidate for each in self._sessions.values()]
        return self._sessions[placement.choose(need, nodes).name]

    async def choose_patiently(self, need: Need) -> Session:
        """If none that is here is able, it waits for those that are due. It does not for room."""
        deadline = time.monotonic() + RESTART_SECONDS
        while True:
            try:
                return self.choose(need)
            except errors.ResourceExhaustedError:
                raise
            except errors.SkerryError:
                due_time = max(self._due.values(), default=0) if self._sessions else deadline
                if (seconds_left := min(due_time, deadline) - time.monotonic()) <= 0:
                    raise
            await self._next_arrival(seconds_left)

    def stock(self, kind: pb.SlotKind) -> Iterator[tuple[Candidate, Iterator[pb.Slot]]]:
        """Some of the nodes that have such slots, each with its own."""
        for shelf in (_shelf(kind, True), _shelf(kind, False)):
            for name in self.shelves.sample(shelf):
                yield self._sessions[name].candidate, self._sessions[name].slots_on(shelf)

    def drop(self, name: str) -> None:
        if session := self._sessions.pop(name, None):
            session.close()

    def get(self, name: str) -> Session | None:
        return self._sessions.get(name)

    def connected(self) -> list[Session]:
        return list(self._sessions.values())

    async def session(self, name: str) -> Session:
        deadline = time.monotonic() + RESTART_SECONDS
        while name not in self._sessions:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise _away(name, errors.UnavailableError)
            await self._next_arrival(seconds_left)
        return self._sessions[name]

    async def _next_arrival(self, at_most_seconds: float) -> None:
        self._arrival.clear()
        await wait_for_event(self._arrival, at_most_seconds)


def _shelf(kind: pb.SlotKind, is_warm: bool) -> Shelf:
    return kind.SerializeToString(deterministic=True), is_warm
