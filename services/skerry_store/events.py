"""Lifecycle events, which triggers write.

Transactions commit in any order, so a watcher that went by a number given at the insert could pass
an event that was yet to commit. Making the writers take turns would serialise creates. So an event
gets its sequence afterwards, from whoever next reads, and it is the readers that take turns.
"""

from dataclasses import dataclass
from typing import Any

from skerry.errors import OutOfRangeError
from skerry.v1.event_pb2 import Event
from skerry_store.database import Database

KEPT_DAYS = 7
KEPT_PER_PROJECT = 100_000

_COLUMNS = "sequence, time, kind, sandbox, name, state, previous_state, failure, checkpoint, age"
_ENUM_PREFIXES = {"kind": "KIND", "state": "STATE", "previous_state": "STATE"}
_UNNUMBERED = "FROM events WHERE project_id = $1 AND sequence IS NULL"
_BATCH = 10_000


@dataclass(frozen=True)
class Log:
    last: int
    forgotten: int

    def check_continues(self, after: int) -> None:
        if after < self.forgotten:
            raise OutOfRangeError(
                f"the events up to {self.forgotten} are no longer kept; list the sandboxes to "
                "catch up, and watch from now",
                "EVENTS_EXPIRED",
            )
        if after > self.last:
            raise OutOfRangeError(f"after cannot be {after}; the last event is {self.last}")


async def record_restore(transaction: Database, sandbox_id: str, snapshot_id: str) -> None:
    """No change of a row tells a trigger that this is what happened."""
    await transaction.rows(
        """
        INSERT INTO events (project_id, kind, sandbox, name, checkpoint, age)
        SELECT project_id, 'restore', id, name,
            (SELECT min(id) FROM checkpoints WHERE (snapshot_id, project_id) = ($2, s.project_id)),
            (SELECT clock_timestamp() - capture_time FROM snapshots WHERE id = $2)
        FROM sandboxes s WHERE id = $1
        """,
        *(sandbox_id, snapshot_id),
    )


async def catch_up(database: Database, project_id: str) -> Log:
    """Gives a sequence to every event that has committed."""
    if await database.row(f"SELECT 1 {_UNNUMBERED} LIMIT 1", project_id):
        while await _number(database, project_id) == _BATCH:
            pass
    return await _log(database, project_id)


async def newest(
    database: Database, project_id: str, sandbox_id: str, before: int | None, limit: int
) -> list[Event]:
    await catch_up(database, project_id)
    order = "< $2 ORDER BY sequence DESC"
    return await _select(database, project_id, sandbox_id, order, before or 2**62, limit)


async def following(
    database: Database, project_id: str, sandbox_id: str, after: int, limit: int
) -> tuple[list[Event], int]:
    """Returns the events, and the sequence after which to look next."""
    log = await catch_up(database, project_id)
    if log.last == after:
        return [], after
    order = "> $2 ORDER BY sequence"
    events = await _select(database, project_id, sandbox_id, order, after, limit)
    # Afterwards, in case some expired while they were being read.
    (await _log(database, project_id)).check_continues(after)
    seen = events[-1].sequence if events else after
    return events, seen if len(events) == limit else max(seen, log.last)


async def expire(database: Database, days: int = KEPT_DAYS, kept: int = KEPT_PER_PROJECT) -> None:
    """Only ever from the start of a log, so that what is left has no holes."""
    query = """
        WITH doomed AS (
            SELECT max(sequence) AS through FROM (
                SELECT sequence, time FROM events WHERE project_id = $1 ORDER BY sequence LIMIT $4
            ) oldest WHERE sequence <= $2 OR time < now() - make_interval(days => $3)
        ), marked AS (
            UPDATE event_logs SET forgotten = through FROM doomed
            WHERE project_id = $1 AND forgotten < through RETURNING through
        )
        DELETE FROM events USING marked WHERE project_id = $1 AND sequence <= through RETURNING 1
    """
    for project in await database.rows("SELECT id FROM projects"):
        surplus = (await catch_up(database, project["id"])).last - kept
        while len(await database.rows(query, project["id"], surplus, days, _BATCH)) == _BATCH:
            pass


async def _number(database: Database, project_id: str) -> int:
    async with database.transaction() as transaction:
        # This takes the turn. The next statement then sees all that the last holder did.
        (log,) = await transaction.rows(
            """
            INSERT INTO event_logs (project_id) VALUES ($1)
            ON CONFLICT (project_id) DO UPDATE SET last = event_logs.last RETURNING last
            """,
            project_id,
        )
        (now,) = await transaction.rows(
            f"""
            WITH numbered AS (
                UPDATE events SET sequence = $2 + place FROM (
                    SELECT id, row_number() OVER (ORDER BY id) AS place {_UNNUMBERED}
                    ORDER BY id LIMIT $3
                ) waiting WHERE events.id = waiting.id RETURNING 1
            )
            UPDATE event_logs SET last = last + (SELECT count(*) FROM numbered)
            WHERE project_id = $1 RETURNING last
            """,
            *(project_id, log["last"], _BATCH),
        )
    return int(now["last"] - log["last"])


async def _log(database: Database, project_id: str) -> Log:
    query = "SELECT last, forgotten FROM event_logs WHERE project_id = $1"
    row = await database.row(query, project_id)
    return Log(**row) if row else Log(0, 0)


async def _select(
    database: Database, project_id: str, sandbox_id: str, order: str, start: int, limit: int
) -> list[Event]:
    # The filter is left out when unused, so that each form of the query gets its own plan.
    condition, extra = ("sandbox = $4 AND", [sandbox_id]) if sandbox_id else ("", [])
    rows = await database.rows(
        f"SELECT {_COLUMNS} FROM events WHERE project_id = $1 AND {condition} sequence {order}"
        " LIMIT $3",
        *(project_id, start, limit, *extra),
    )
    return [_to_message(row) for row in rows]


def _to_message(row: dict[str, Any]) -> Event:
    for column, prefix in _ENUM_PREFIXES.items():
        row[column] = row[column] and f"{prefix}_{row[column].upper()}"
    return Event(**row)
