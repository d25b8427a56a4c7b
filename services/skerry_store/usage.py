"""Resource hours, from the ledger of changes that triggers write.

A change counts from its time, or from the period's start, to the period's end. Its later undoing is
a change of the opposite sign.
"""

from datetime import datetime, timedelta

from skerry.v1.usage_pb2 import Usage
from skerry_store.database import Database
from skerry_store.keys import IN_SIGHT, Bearer
from skerry_store.projects import FULL_NAME, JOINED

EXACT_FOR = timedelta(days=2)

# By the ledger's column: its field in a report, and how many make that field's unit.
_REPORTED = {
    "awake": ("sandbox_hours", 1),
    "vcpus": ("vcpu_hours", 1),
    "memory_mib": ("memory_gib_hours", 1024),
    "storage_mib": ("storage_gib_hours", 1024),
}
_POSITION = f"""({FULL_NAME} || ' ' || p.id) COLLATE "C" """
_BATCH = 50_000


def position(usage: Usage) -> str:
    return f"{usage.project} {usage.project_id}"


async def page(
    database: Database,
    seer: Bearer,
    project_id: str,
    period: tuple[datetime, datetime | None],
    after: str,
    limit: int,
) -> list[Usage]:
    sums = (
        f"coalesce(sum({column} * seconds) / 3600 / {unit}, 0)::float AS {field}"
        for column, (field, unit) in _REPORTED.items()
    )
    rows = await database.rows(
        f"""
        SELECT project, project_id, hours.* FROM (
            SELECT {FULL_NAME} AS project, p.id AS project_id, {_POSITION} AS position FROM {JOINED}
            WHERE {IN_SIGHT} AND $3 IN ('', p.id) AND {_POSITION} > $6
                AND p.create_time < least($5, now()) AND coalesce(p.delete_time > $4, true)
            ORDER BY position LIMIT $7
        ) listed, LATERAL (
            SELECT {", ".join(sums)}
            FROM usage_changes c,
                extract(epoch FROM least($5, now()) - greatest(time, $4)) AS seconds
            WHERE c.project_id = listed.project_id AND time < least($5, now()) AND seconds > 0
        ) hours ORDER BY position
        """,
        *(*seer.sight, project_id, *period, after, limit),
    )
    return [Usage(**row) for row in rows]


async def merge(database: Database, older_than: timedelta = EXACT_FOR) -> None:
    """Shares each change out between the whole hours around it, in the parts that keep its total.

    A project then has about two rows for each hour, however many sandboxes it had.
    """
    columns = ", ".join(_REPORTED)
    query = f"""
        WITH old AS (
            DELETE FROM usage_changes WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM usage_changes
                WHERE NOT is_merged AND time < date_trunc('hour', now() - $1::interval, 'UTC')
                LIMIT $2 FOR UPDATE SKIP LOCKED
            )) RETURNING *
        )
        INSERT INTO usage_changes (project_id, time, is_merged, {columns})
        SELECT project_id, edge, true, {", ".join(f"sum({each} * part)" for each in _REPORTED)}
        FROM old, date_trunc('hour', time, 'UTC') AS start,
            round(extract(epoch FROM time - start) / 3600, 12) AS late,
            LATERAL (VALUES (start, 1 - late), (start + interval '1 hour', late)) AS _ (edge, part)
        GROUP BY project_id, edge RETURNING 1
    """
    while await database.rows(query, older_than, _BATCH):
        pass
