"""What every API does now and then: ends the builds of one that died, and lets old things go."""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from skerry.errors import SkerryError
from skerry_services.api.builds import limits
from skerry_services.api.builds.workshop import clear_away
from skerry_services.api.parts import Parts
from skerry_store import builds, uploads
from skerry_store.database import Database

INTERRUPTED = "the API stopped while it ran; build again, and the finished steps will be reused"
_SILENT_SECONDS = 30
_INTERVAL_SECONDS = 2
_ROUNDS_PER_EXPIRY = 30

_log = logging.getLogger(__name__)


async def keep_up(parts: Parts) -> None:
    database = parts.database
    for round in itertools.count():
        with _or_later("silent builds"):
            for id, sandbox_id in await builds.silent(database, _SILENT_SECONDS):
                with _or_later(f"build {id}"):
                    await builds.mark_failed(database, id, INTERRUPTED)
                    await clear_away(parts, id, sandbox_id)
        if round % _ROUNDS_PER_EXPIRY == 0:
            with _or_later("old builds, steps and uploads"):
                await expire(database)
        await asyncio.sleep(_INTERVAL_SECONDS)


async def expire(database: Database) -> None:
    await uploads.expire(database)
    await builds.expire(
        database,
        builds_kept=limits.BUILDS_KEPT,
        steps_kept=limits.STEPS_KEPT,
        step_days=limits.STEP_DAYS,
    )


@contextmanager
def _or_later(what: str) -> Iterator[None]:
    try:
        yield
    except SkerryError as error:
        _log.warning("%s will be tidied later: %s", what, error)
