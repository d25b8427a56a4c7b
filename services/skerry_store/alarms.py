"""When each sandbox's timers began to count, and when they are next to be looked at."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime

from skerry_store.database import Database
from skerry_store.lifecycle import HAS_VM
from skerry_store.sandboxes import Sandbox


async def mark_active(database: Database, id: str, time: datetime, *, is_due: bool = True) -> None:
    query = "UPDATE sandboxes SET active_time = $2, due_time = coalesce($3, due_time) WHERE id = $1"
    await database.rows(query, id, time, datetime.now(UTC) if is_due else None)


async def mark_schedule_kept(database: Database, id: str, disk_only: bool) -> None:
    """A full checkpoint is one of the disk too."""
    full = "" if disk_only else ", full_checkpoint_time = $2"
    query = f"UPDATE sandboxes SET due_time = $2, disk_checkpoint_time = $2{full} WHERE id = $1"
    await database.rows(query, id, datetime.now(UTC))


async def mark_timers_changed(database: Database, id: str, changes: Mapping[str, object]) -> None:
    query = "UPDATE sandboxes SET timers = timers || $2, due_time = now() WHERE id = $1"
    await database.rows(query, id, changes)


async def mark_deadline(database: Database, id: str, time: datetime, *, only_later: bool) -> bool:
    """False if it has no VM, or if its deadline has passed, and so may have been acted on."""
    rows = await database.rows(
        """
        UPDATE sandboxes SET due_time = $5, deadline_time =
            CASE WHEN NOT $3 OR deadline_time < $2 THEN $2 ELSE deadline_time END
        WHERE id = $1 AND state = ANY($4) AND coalesce(deadline_time > $5, true) RETURNING 1
        """,
        *(id, time, only_later, list(HAS_VM), datetime.now(UTC)),
    )
    return bool(rows)


async def mark_due(database: Database, seen: Sandbox, time: datetime | None) -> None:
    """Does nothing if its state, its timers or its deadline have changed since it was `seen`."""
    await database.rows(
        """
        UPDATE sandboxes SET due_time = $2
        WHERE id = $1 AND state = $3 AND timers <@ $4 AND deadline_time IS NOT DISTINCT FROM $5
        """,
        *(seen.id, time, seen.state, asdict(seen.spec.timers), seen.deadline_time),
    )


async def due(database: Database, limit: int) -> list[str]:
    query = "SELECT id FROM sandboxes WHERE due_time <= $1 AND state <> 'deleted' ORDER BY due_time"
    return [row["id"] for row in await database.rows(f"{query} LIMIT $2", datetime.now(UTC), limit)]
