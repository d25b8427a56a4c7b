"""The audit record of each call that changes something or starts a command."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from skerry.errors import InvalidArgumentError, SkerryError, UnavailableError
from skerry.v1 import role_pb2
from skerry_common import ids, telemetry
from skerry_services.api import auth, summaries
from skerry_services.api.http.routes import ROUTES, Route
from skerry_store import calls
from skerry_store.calls import Ending
from skerry_store.database import Database

_FLUSH_SECONDS = 0.2
_HEARTBEAT_SECONDS = 5
_ABANDONED_SECONDS = 30
_BATCH = 1000
# One that is dropped still reaches the log, as if its API had stopped.
_MAX_WAITING = 100_000

_log = logging.getLogger(__name__)
_changed_project: ContextVar[str | None] = ContextVar("changed_project", default=None)


def _is_audited(route: Route) -> bool:
    options: Any = route.method.GetOptions()
    return route.verb != "GET" and not options.Extensions[role_pb2.unaudited]


AUDITED = {route.method.name for route in ROUTES if _is_audited(route)}


def also_for(project_id: str) -> None:
    """Puts this call's record in the log of a project that it changes, beside its caller's."""
    _changed_project.set(project_id)


class Auditor:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._open: set[int] = set()
        self._ended: deque[Ending] = deque(maxlen=_MAX_WAITING)

    async def begin(
        self, method: str, request: Any
    ) -> AbstractContextManager[Callable[[object], None]]:
        """Raises if the call cannot be recorded. A stream's outcome is that of its start."""
        sandbox = summaries.sandbox_in(request)
        is_id = ids.has_form(ids.SANDBOX_PREFIX, sandbox)
        detail = summaries.of_request(request, sandbox if is_id else "")
        if not auth.has_key():
            detail = f"by_token=true {detail}".rstrip()
        named = (sandbox, "") if is_id else ("", sandbox)
        with telemetry.span("audit"):
            id = await calls.begin(self._database, auth.bearer().caller, method, *named, detail)
        return self._awaiting_outcome(id, detail)

    async def keep_writing(self) -> None:
        heartbeat_time = 0.0
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            try:
                await self._flush()
                if time.monotonic() > heartbeat_time:
                    await self._adopt_abandoned()
                    heartbeat_time = time.monotonic() + _HEARTBEAT_SECONDS
            except UnavailableError as error:
                _log.warning("the outcomes of calls are left for later: %s", error)
                await asyncio.sleep(1)

    async def close(self) -> None:
        with suppress(UnavailableError, TimeoutError):
            await asyncio.wait_for(self._flush(), 1)

    @contextmanager
    def _awaiting_outcome(self, id: int, detail: str) -> Iterator[Callable[[object], None]]:
        def end(outcome: str, detail: str, created: str | None = None) -> None:
            if id in self._open:
                self._open.remove(id)
                self._ended.append(Ending(id, outcome, detail, created, _changed_project.get()))

        def note_answer(response: Any) -> None:
            if id in self._open:
                result = getattr(response, "id", "")
                created = result if ids.has_form(ids.SANDBOX_PREFIX, result) else None
                made = "" if created else summaries.of_response(response)
                end("OK", f"{detail} {made}".strip(), created)

        self._open.add(id)
        try:
            yield note_answer
        except InvalidArgumentError as error:
            # A password may have been pasted into the wrong field.
            end(error.reason, "")
            raise
        except Exception as error:
            end(error.reason if isinstance(error, SkerryError) else "INTERNAL", detail)
            raise
        finally:
            end("CANCELLED", detail)

    async def _flush(self) -> None:
        while self._ended:
            batch = [self._ended.popleft() for _ in range(min(len(self._ended), _BATCH))]
            try:
                await calls.move_to_log(self._database, batch)
            except BaseException:
                self._ended.extendleft(reversed(batch))
                raise

    async def _adopt_abandoned(self) -> None:
        if self._open:
            await calls.mark_alive(self._database, list(self._open))
        self._ended.extend(await calls.abandoned(self._database, _ABANDONED_SECONDS, _BATCH))
