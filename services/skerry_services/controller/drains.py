"""Empties nodes: those that an operator drains, and those that are about to stop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import Context

from skerry.errors import SkerryError, UnavailableError, from_parts
from skerry_common.tasks import all_settled, in_background
from skerry_services.controller.fleet import Fleet
from skerry_store import nodes, operations, sandboxes
from skerry_store.database import Database
from skerry_store.lifecycle import AWAKE, HAS_VM, Verb
from skerry_store.operations import Arguments

_POLL_SECONDS = 1
_REST_SECONDS = 10
# For each node. More would only share its disk and its link, and each would be stopped for longer.
_MOVES_AT_ONCE = 4
# Whoever was stopping a node may have been stopped in turn.
_LEAVING_SECONDS = 60

_log = logging.getLogger(__name__)


class Drains:
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        reconcile: Callable[[str], Awaitable[None]],
        doubtful: Callable[[], set[str]],
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._reconcile = reconcile
        self._doubtful = doubtful
        self._closed: set[str] = set()
        self._draining: dict[str, asyncio.Task[None]] = {}
        # By node: until when it is taken to be stopping.
        self._stopping: dict[str, float] = {}
        self._turn = asyncio.Lock()

    async def keep_following_orders(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.follow_orders()
            except UnavailableError as error:
                _log.warning("%s", error)

    async def follow_orders(self) -> None:
        async with self._turn:
            orders = await nodes.orders(self._database)
            for name in orders.deleted:
                self._fleet.drop(name)
                await nodes.mark_disconnected(self._database, name)
            self._close_only(orders.draining)
            for name in self._draining.keys() - orders.draining:
                self._draining.pop(name).cancel()
            for name in orders.draining - self._draining.keys():
                # It outlasts the call that began it, and so must not add to that call's trace.
                self._draining[name] = Context().run(in_background, self._keep_empty(name))

    def note_arrival(self, name: str) -> None:
        """If it was stopping it has started again. It may have been admitted as draining."""
        self._stopping.pop(name, None)
        self._closed.add(name)

    async def see_off(self, name: str) -> None:
        """What cannot move is suspended. If that fails, the node stays, and gets work again."""
        session = await self._fleet.session(name)
        self._stopping[name], session.is_leaving = float("inf"), True
        self._closed.add(name)

        async def suspend(id: str) -> None:
            failure = await self._carry_out(id, Verb.SUSPEND, Arguments())
            if failure and (await sandboxes.get(self._database, id)).state in HAS_VM:
                code, reason, cause = failure
                raise from_parts(code, reason, f"sandbox {id} was not suspended: {cause}")

        try:
            if any(not other.is_leaving for other in self._fleet.connected()):
                await self._move_all(name)
            while left := [
                s for s in await sandboxes.on_node(self._database, name) if s.state in AWAKE
            ]:
                await all_settled(*(suspend(sandbox.id) for sandbox in left))
        except BaseException:
            self._stopping.pop(name, None)
            session.is_leaving = name in self._draining
            raise
        self._stopping[name] = time.monotonic() + _LEAVING_SECONDS

    def _close_only(self, draining: set[str]) -> None:
        """A node that may be lost is passed over too, but is better than none."""
        now = time.monotonic()
        self._stopping = {name: end for name, end in self._stopping.items() if end > now}
        closed, doubtful = {*draining, *self._stopping}, self._doubtful()
        shunned = closed | doubtful
        if doubtful and any(each.node.name not in shunned for each in self._fleet.connected()):
            closed = shunned
        for name in closed | self._closed:
            if session := self._fleet.get(name):
                session.is_leaving = name in closed
        self._closed = closed

    async def _keep_empty(self, name: str) -> None:
        recorded = None
        while True:
            try:
                problem = await self._move_all(name)
                if problem != recorded:
                    await nodes.mark_drain_problem(self._database, name, problem)
                    recorded = problem
            except SkerryError as error:
                problem = str(error)
                _log.warning(
                    "the drain of node %s is held up: %s", name, error, extra={"node": name}
                )
            await asyncio.sleep(_REST_SECONDS if problem else _POLL_SECONDS)

    async def _move_all(self, name: str) -> str:
        """Returns why one of them did not move, if any did not."""
        lanes, problems = asyncio.Semaphore(_MOVES_AT_ONCE), [""]

        async def move(id: str) -> None:
            async with lanes:
                try:
                    failure = await self._carry_out(id, Verb.MOVE, Arguments(node=name))
                    cause = failure[-1] if failure else ""
                except SkerryError as error:
                    cause = str(error)
                if cause:
                    problems.append(f"sandbox {id} was not moved: {cause}")

        await all_settled(
            *(move(each.id) for each in await sandboxes.on_node(self._database, name))
        )
        return problems[-1]

    async def _carry_out(self, id: str, verb: Verb, arguments: Arguments) -> list[str] | None:
        """Returns its failure. The end of a drain does not cut it short."""
        operation = await operations.submit(self._database, id, verb, arguments)

        async def reconcile() -> None:
            await self._reconcile(id)

        await asyncio.shield(in_background(reconcile()))
        return (await operations.get(self._database, operation.id)).failure
