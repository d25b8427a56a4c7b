"""Builds, their logs, and the cache of their steps."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from skerry.errors import AbortedError
from skerry.v1 import template_pb2
from skerry_common import ids
from skerry_store import positions
from skerry_store.database import Database

ID_PREFIX = "bld"


@dataclass(frozen=True)
class Build:
    id: str
    name: str
    state: str
    template: str
    failure: str
    failure_output: str
    failure_reason: str
    failure_line: int
    create_time: datetime
    end_time: datetime | None

    def to_message(self) -> template_pb2.Build:
        values: dict[str, Any] = vars(self) | {"state": f"STATE_{self.state.upper()}"}
        return template_pb2.Build(**values)


@dataclass(frozen=True)
class Step:
    snapshot_id: str
    result: dict[str, Any]


_COLUMNS = ", ".join(field.name for field in fields(Build))


async def insert(transaction: Database, project_id: str, name: str, request_id: str) -> Build:
    query = "INSERT INTO builds (id, project_id, name, request_id) VALUES ($1, $2, $3, $4)"
    values = (ids.new(ID_PREFIX), project_id, name, request_id or None)
    return Build(**(await transaction.rows(f"{query} RETURNING {_COLUMNS}", *values))[0])


async def mark_waiting(transaction: Database, id: str, draft: bytes) -> Build:
    query = "UPDATE builds SET state = 'waiting', draft = $2 WHERE id = $1"
    return Build(**(await transaction.rows(f"{query} RETURNING {_COLUMNS}", id, draft))[0])


async def read_draft(database: Database, id: str) -> bytes | None:
    return (await database.row("SELECT draft FROM builds WHERE id = $1", id) or {}).get("draft")


async def mark_begun(transaction: Database, id: str) -> Build:
    query = "UPDATE builds SET state = 'running', alive_time = now() WHERE state = 'waiting'"
    if row := await transaction.row(f"{query} AND id = $1 RETURNING {_COLUMNS}", id):
        return Build(**row)
    raise AbortedError("the build was cancelled")


async def running(transaction: Database, project_id: str) -> list[Build]:
    """Until the transaction ends, no other can ask this, so the answer stays true."""
    await transaction.rows("SELECT FROM projects WHERE id = $1 FOR NO KEY UPDATE", project_id)
    return await _select(transaction, "state = 'running'", project_id)


async def created_by(database: Database, project_id: str, request_id: str) -> Build | None:
    return next(iter(await _select(database, "request_id = $2", project_id, request_id)), None)


async def find(database: Database, project_id: str, id_or_name: str) -> Build | None:
    column = "id" if ids.has_form(ID_PREFIX, id_or_name) else "name"
    condition = f"{column} = $2 ORDER BY create_time DESC LIMIT 1"
    return next(iter(await _select(database, condition, project_id, id_or_name)), None)


async def page(
    database: Database, project_id: str, name: str, after: str, limit: int
) -> list[Build]:
    condition = f"""$2 IN ('', name) AND ($3 = '' OR {positions.in_sql("t")} < $3 COLLATE "C")
        ORDER BY create_time DESC, id COLLATE "C" DESC LIMIT $4"""
    return await _select(database, condition, project_id, name, after, limit)


async def mark_alive(database: Database, id: str) -> bool:
    """False once it has ended, whoever ended it."""
    query = "UPDATE builds SET alive_time = now() WHERE id = $1 AND state = 'running' RETURNING 1"
    return bool(await database.rows(query, id))


async def mark_sandbox(database: Database, id: str, sandbox_id: str | None) -> None:
    await database.rows("UPDATE builds SET sandbox_id = $2 WHERE id = $1", id, sandbox_id)


async def mark_succeeded(transaction: Database, id: str, template: str) -> bool:
    return await _end(transaction, id, "succeeded", template=template)


async def mark_failed(
    database: Database, id: str, failure: str, output: str = "", reason: str = "", line: int = 0
) -> None:
    details = {"failure_output": output, "failure_reason": reason, "failure_line": line}
    await _end(database, id, "failed", failure=failure, **details)


async def mark_cancelled(database: Database, id: str) -> None:
    await _end(database, id, "cancelled")


async def silent(database: Database, for_seconds: float) -> list[tuple[str, str | None]]:
    """The builds that nobody attends to any more, each with the sandbox that it has left."""
    rows = await database.rows(
        """
        SELECT id, sandbox_id FROM builds WHERE (state = 'running' OR sandbox_id IS NOT NULL)
            AND alive_time < now() - make_interval(secs => $1)
        """,
        for_seconds,
    )
    return [(row["id"], row["sandbox_id"]) for row in rows]


async def append_log(database: Database, id: str, sequence: int, text: str) -> None:
    query = "INSERT INTO build_logs VALUES ($1, $2, $3) ON CONFLICT DO NOTHING"
    await database.rows(query, id, sequence, text)


async def trim_log(database: Database, id: str, through: int) -> None:
    await database.rows(
        "DELETE FROM build_logs WHERE build_id = $1 AND sequence <= $2", id, through
    )


async def read_log(
    database: Database, id: str, after: int, limit: int
) -> list[template_pb2.BuildEvent]:
    query = "SELECT * FROM build_logs WHERE build_id = $1 AND sequence > $2 ORDER BY sequence"
    rows = await database.rows(f"{query} LIMIT $3", id, after, limit)
    return [
        template_pb2.BuildEvent(sequence=row["sequence"], log=row["text"], time=row["time"])
        for row in rows
    ]


async def use_step(database: Database, project_id: str, key: str) -> Step | None:
    query = "UPDATE build_steps SET use_time = now() WHERE project_id = $1 AND key = $2"
    row = await database.row(f"{query} RETURNING snapshot_id, result", project_id, key)
    return Step(**row) if row else None


async def save_step(transaction: Database, project_id: str, key: str, step: Step) -> None:
    await transaction.rows(
        """
        INSERT INTO build_steps VALUES ($1, $2, $3, $4) ON CONFLICT (project_id, key)
        DO UPDATE SET snapshot_id = $3, result = $4, use_time = now()
        """,
        *(project_id, key, step.snapshot_id, step.result),
    )


async def expire(database: Database, *, builds_kept: int, steps_kept: int, step_days: int) -> None:
    """The counts are for each project."""
    await database.rows(
        """
        DELETE FROM builds WHERE state <> 'running' AND sandbox_id IS NULL AND id IN (
            SELECT id FROM (
                SELECT id, rank() OVER (PARTITION BY project_id ORDER BY create_time DESC)
                FROM builds
            ) ranked WHERE rank > $1
        )
        """,
        builds_kept,
    )
    await database.rows(
        """
        DELETE FROM build_steps WHERE (project_id, key) IN (
            SELECT project_id, key FROM (
                SELECT *, rank() OVER (PARTITION BY project_id ORDER BY use_time DESC)
                FROM build_steps
            ) ranked WHERE rank > $1 OR use_time < now() - make_interval(days => $2)
        )
        """,
        *(steps_kept, step_days),
    )


async def _end(database: Database, id: str, state: str, **outcome: object) -> bool:
    terms = "".join(f", {column} = ${n}" for n, column in enumerate(outcome, start=3))
    rows = await database.rows(
        f"""
        UPDATE builds SET state = $2, end_time = clock_timestamp(){terms}
        WHERE id = $1 AND state IN ('waiting', 'running') RETURNING 1
        """,
        *(id, state, *outcome.values()),
    )
    return bool(rows)


async def _select(database: Database, condition: str, *arguments: object) -> list[Build]:
    query = f"SELECT {_COLUMNS} FROM builds t WHERE project_id = $1 AND {condition}"
    return [Build(**row) for row in await database.rows(query, *arguments)]
