"""Who may call what from another machine."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from skerry.errors import PermissionDeniedError, UnavailableError
from skerry_common import tls
from skerry_common.interceptor import Context
from skerry_store import enrolments
from skerry_store.database import Database

_CHECK_SECONDS = 1

_log = logging.getLogger(__name__)


class Admission:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._streams: dict[Callable[[], None], tls.Holder] = {}

    async def guard(self, context: Context, method: str) -> None:
        caller = tls.peer(context)
        service = method.removeprefix("skerry.internal.v1.").partition("/")[0]
        if service == "ControllerService" and caller.name == tls.API:
            return
        node = caller.node(tls.node_name)
        if not node or service not in ("NodeStreamService", "ObjectService"):
            raise PermissionDeniedError(f"{caller.name} may not call {method}")
        await enrolments.check(self._database, node, caller.record_id)

    @contextmanager
    def watching(self, caller: tls.Holder, end: Callable[[], None]) -> Iterator[None]:
        """A node's stream outlasts the check with which it began."""
        if caller.name:
            self._streams[end] = caller
        try:
            yield
        finally:
            self._streams.pop(end, None)

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                if self._streams:
                    await self._end_revoked()
            except UnavailableError as error:
                _log.warning("%s", error)

    async def _end_revoked(self) -> None:
        streams = dict(self._streams)
        nodes = [caller.node(tls.node_name) for caller in streams.values()]
        enrolled = await enrolments.ids_of(self._database, nodes)
        for end, caller in streams.items():
            if caller.record_id not in enrolled:
                end()
