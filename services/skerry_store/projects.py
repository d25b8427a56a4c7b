"""Projects and their limits. To a key, one that it cannot see does not exist."""

from collections.abc import Mapping
from datetime import timedelta

from skerry.errors import FailedPreconditionError, NotFoundError, quoted
from skerry.v1.project_pb2 import Project
from skerry_common import ids
from skerry_common.validation import NAME
from skerry_store import keys
from skerry_store.database import Database
from skerry_store.keys import IN_SIGHT, Bearer
from skerry_store.organisations import CURRENT

ID_PREFIX = "prj"
EGRESS = ("egress_default", "egress_ceiling", "internal_ranges")
JOINED = "projects p JOIN organisations o ON o.id = p.organisation_id"
FULL_NAME = "o.name || '/' || p.name"

# What its owner would miss, as opposed to caches and history.
_CONTENTS = {
    "sandboxes": "state <> 'deleted'",
    "checkpoints": "true",
    "volumes": "true",
    "templates": "true",
    "builds": "state = 'running'",
    "secrets": "sandbox_id IS NULL",
}


async def insert(transaction: Database, organisation_id: str, name: str) -> str | None:
    """Returns the new id, or nothing if the name is taken."""
    query = "INSERT INTO projects (id, organisation_id, name) VALUES ($1, $2, $3)"
    values = ids.new(ID_PREFIX), organisation_id, name
    row = await transaction.row(f"{query} ON CONFLICT DO NOTHING RETURNING id", *values)
    return row["id"] if row else None


async def id_of(database: Database, seer: Bearer, reference: str, *, ever: bool = False) -> str:
    """With `ever`, the id of one that was deleted will do, for what outlasts it."""
    if reference in ("", CURRENT):
        return seer.project_id
    organisation, slash, name = reference.rpartition("/")
    organisation = organisation if slash else seer.organisation_id
    query = f"""
        SELECT p.id FROM {JOINED} WHERE {IN_SIGHT} AND (
            (p.id = $3 AND ($6 OR p.delete_time IS NULL))
            OR ($4 IN (o.id, o.name) AND p.name = $5 AND p.delete_time IS NULL)
        )
    """
    if NAME.fullmatch(organisation) and NAME.fullmatch(name):
        for row in await database.rows(query, *seer.sight, reference, organisation, name, ever):
            return str(row["id"])
    raise NotFoundError(
        f"project {quoted(reference)} does not exist; `skerry project ls` lists the ones that do",
        "PROJECT_NOT_FOUND",
    )


async def get(database: Database, id: str) -> Project:
    (project,) = await _select(database, "p.id = $1", id)
    return project


async def page(
    database: Database, seer: Bearer, organisation_id: str, after: str, limit: int
) -> list[Project]:
    condition = f"""{IN_SIGHT} AND p.delete_time IS NULL AND $3 IN ('', o.id)
        AND {FULL_NAME} > $4 COLLATE "C" ORDER BY {FULL_NAME} COLLATE "C" LIMIT $5"""
    return await _select(database, condition, *seer.sight, organisation_id, after, limit)


async def mark_changed(
    transaction: Database, id: str, quota: Mapping[str, int | None], egress: Mapping[str, object]
) -> None:
    """A quota of nothing is lifted."""
    assert egress.keys() <= set(EGRESS)
    terms = "".join(f", {column} = ${n}" for n, column in enumerate(egress, start=3))
    query = f"UPDATE projects SET quota = jsonb_strip_nulls(quota || $2){terms} WHERE id = $1"
    await transaction.rows(query, id, quota, *egress.values())


async def mark_deleted(transaction: Database, id: str) -> None:
    # It waits for the inserts that are under way, and the quota's trigger refuses later ones.
    await transaction.rows("SELECT FROM projects WHERE id = $1 FOR UPDATE", id)
    counts = (
        f"(SELECT count(*) FROM {table} WHERE project_id = $1 AND {condition}) AS {table}"
        for table, condition in _CONTENTS.items()
    )
    (row,) = await transaction.rows(f"SELECT {', '.join(counts)}", id)
    if left := [f"{table} ({count})" for table, count in row.items() if count]:
        raise FailedPreconditionError(
            f"the project still has {', '.join(left)}; delete them first, with one of its keys",
            "NOT_EMPTY",
        )
    await keys.mark_revoked(transaction, id)
    for table in ("build_steps", "uploads", "request_rates"):
        await transaction.rows(f"DELETE FROM {table} WHERE project_id = $1", id)
    await transaction.rows("UPDATE projects SET delete_time = now() WHERE id = $1", id)


async def count_request(database: Database, id: str, per_second: int) -> bool:
    """False if it is one too many. That one does not count, so a flood cannot shut others out."""
    query = """
        INSERT INTO request_rates AS rates VALUES ($1, clock_timestamp() + $2)
        ON CONFLICT (project_id) DO UPDATE
        SET due_time = greatest(rates.due_time, clock_timestamp()) + $2
        WHERE rates.due_time + $2 <= clock_timestamp() + interval '1 second' RETURNING 1
    """
    return bool(await database.rows(query, id, timedelta(microseconds=10**6 // per_second)))


async def _select(database: Database, condition: str, *arguments: object) -> list[Project]:
    rows = await database.rows(
        f"""
        SELECT p.id, p.name, o.name AS organisation, quota, {", ".join(EGRESS)}, p.create_time,
            held_in(p.id) AS used
        FROM {JOINED} WHERE {condition}
        """,
        *arguments,
    )
    return [Project(**row) for row in rows]
