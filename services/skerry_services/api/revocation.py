"""Ends the open calls of a key that has expired or was revoked, through whichever replica."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from skerry.errors import SkerryError, UnavailableError
from skerry.v1.key_pb2 import Key
from skerry_services.api import auth
from skerry_store import keys
from skerry_store.database import Database

_INTERVAL_SECONDS = 1


class Revocations:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._key_ids: dict[asyncio.Task[Any], str] = {}
        self._causes: dict[asyncio.Task[Any], SkerryError] = {}

    @contextmanager
    def only_while_key_works(self) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        if key_id := auth.key_id():
            self._key_ids[task] = key_id
        try:
            yield
        finally:
            self._key_ids.pop(task, None)
            if cause := self._causes.pop(task, None):
                task.uncancel()
                raise cause

    async def keep_watching(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            # No key can be revoked while the database is away, so its outage ends no call.
            with suppress(UnavailableError):
                if self._key_ids:
                    self._cut(await keys.states(self._database, set(self._key_ids.values())))

    def _cut(self, states: dict[str, int]) -> None:
        for task, key_id in list(self._key_ids.items()):
            if (state := states.get(key_id, Key.STATE_ACTIVE)) != Key.STATE_ACTIVE:
                del self._key_ids[task]
                self._causes[task] = auth.ended(key_id, state)
                task.cancel()
