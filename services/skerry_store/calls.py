"""Calls on their way into the audit log.

Writers of the log take turns, which a create or a command must not wait for. So a call is first
noted in a table of its own, before it does anything, and is moved to the log with its outcome.
"""

from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass

from skerry.v1.audit_pb2 import AuditRecord
from skerry_store import audit
from skerry_store.database import Database
from skerry_store.keys import Caller

UNKNOWN = "UNKNOWN"


@dataclass(frozen=True)
class Ending:
    id: int
    outcome: str
    detail: str
    # If it created one.
    sandbox_id: str | None = None
    # Another project that it changed, whose log gets the record too.
    project_id: str | None = None


async def begin(
    database: Database, caller: Caller, method: str, sandbox_id: str, name: str, detail: str
) -> int:
    """`name` is the sandbox's, where the call does not give its id.

    The commit waits for no disk. Any later commit that does wait flushes this one before itself.
    """
    (row,) = await database.rows(
        """
        INSERT INTO open_calls (project_id, key, method, detail, sandbox)
        VALUES ($1, $2, $3, $4, coalesce(
            (SELECT id FROM sandboxes WHERE project_id = $1 AND name = $6 AND state <> 'deleted'),
            $5
        )) RETURNING id, set_config('synchronous_commit', 'off', true)
        """,
        *(caller.project_id, caller.key_id, method, audit.escape(detail), sandbox_id, name),
    )
    return int(row["id"])


async def mark_alive(database: Database, ids: Collection[int]) -> None:
    await database.rows("UPDATE open_calls SET alive_time = now() WHERE id = ANY($1)", ids)


async def abandoned(database: Database, for_seconds: float, limit: int) -> list[Ending]:
    """Those whose API has stopped, which may or may not have carried them out."""
    rows = await database.rows(
        """
        SELECT id, detail FROM open_calls
        WHERE alive_time < now() - make_interval(secs => $1) ORDER BY id LIMIT $2
        """,
        *(for_seconds, limit),
    )
    return [Ending(outcome=UNKNOWN, **row) for row in rows]


async def move_to_log(database: Database, endings: Sequence[Ending]) -> None:
    """It can be repeated."""
    ids, outcomes, details, *subjects = zip(*map(astuple, endings), strict=True)
    async with database.transaction() as transaction:
        await audit.take_turn(transaction)
        await transaction.rows(
            """
            WITH ended AS (
                DELETE FROM open_calls c USING unnest(
                    $2::bigint[], $3::text[], $4::text[], $5::text[], $6::text[]
                ) AS e (id, outcome, detail, created, changed) WHERE c.id = e.id
                RETURNING e.*, project_id, time, key, method, sandbox
            )
            INSERT INTO audit_records (
                organisation_id, project_id, time, kind, count, key, method, sandbox, detail,
                outcome, protocol, host, port, path, rule, secret
            )
            SELECT organisation_id, p.id, time, $1, 1, key, method, coalesce(created, sandbox),
                detail, outcome, '', '', 0, '', '', ''
            FROM ended JOIN projects p ON p.id IN (project_id, changed) ORDER BY ended.id
            """,
            *(AuditRecord.KIND_CALL, ids, outcomes, list(map(audit.escape, details)), *subjects),
        )
