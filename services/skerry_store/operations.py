"""Each sandbox's queue of operations. One is recorded before it is begun, so no crash loses it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import asyncpg

from skerry import errors
from skerry_store.database import Database
from skerry_store.lifecycle import Verb


@dataclass(frozen=True)
class Arguments:
    """Each verb reads only its own."""

    # Set by a timer: it is done only if the sandbox has been idle for this long.
    idle_seconds: int = 0
    name: str | None = None
    takes_name: bool = False
    disk_only: bool = False
    scheduled: bool = False
    cold_boot: bool = False
    vcpus: int = 0
    memory_mib: int = 0
    disk_mib: int = 0
    count: int = 0
    # The node that a move is to empty. Where it goes, and whether it was paused, are noted later.
    node: str = ""
    target: str = ""
    was_paused: bool = False
    # Noted as it begins: the sandbox has a snapshot to fall back to.
    was_suspended: bool = False


@dataclass(frozen=True)
class Operation:
    id: int
    sandbox_id: str
    verb: Verb
    arguments: Arguments
    snapshot_id: str | None
    has_begun: bool
    is_over: bool
    made: list[str]
    failure: list[str] | None


_COLUMNS = "id, sandbox_id, verb, arguments, snapshot_id, has_begun, is_over, made, failure"


async def submit(
    database: Database,
    sandbox_id: str,
    verb: Verb,
    arguments: Arguments,
    snapshot_id: str | None = None,
    request_id: str = "",
) -> Operation:
    """With a request id that was used before, it returns that operation."""
    try:
        (row,) = await database.rows(
            f"""
            INSERT INTO operations (sandbox_id, verb, arguments, snapshot_id, request_id)
            VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (sandbox_id, request_id) DO UPDATE SET request_id = excluded.request_id
            RETURNING {_COLUMNS}
            """,
            *(sandbox_id, verb, asdict(arguments), snapshot_id, request_id or None),
        )
    except asyncpg.ForeignKeyViolationError:
        raise errors.NotFoundError("the checkpoint was deleted", "CHECKPOINT_NOT_FOUND") from None
    return _from_row(row)


async def get(database: Database, id: int) -> Operation:
    (row,) = await database.rows(f"SELECT {_COLUMNS} FROM operations WHERE id = $1", id)
    return _from_row(row)


async def next_for(database: Database, sandbox_id: str) -> Operation | None:
    query = f"SELECT {_COLUMNS} FROM operations WHERE sandbox_id = $1 AND NOT is_over ORDER BY id"
    row = await database.row(f"{query} LIMIT 1", sandbox_id)
    return _from_row(row) if row else None


async def waiting(database: Database, for_seconds: float, limit: int) -> list[str]:
    """The sandboxes whose queue has not been empty for so long."""
    rows = await database.rows(
        """
        SELECT DISTINCT sandbox_id FROM operations
        WHERE NOT is_over AND create_time < now() - make_interval(secs => $1) LIMIT $2
        """,
        *(for_seconds, limit),
    )
    return [row["sandbox_id"] for row in rows]


async def mark_begun(database: Database, id: int, was_suspended: bool) -> bool:
    """False if it has been withdrawn."""
    query = "UPDATE operations SET has_begun = true, arguments = arguments || $2"
    note = {"was_suspended": was_suspended}
    return bool(
        await database.rows(f"{query} WHERE id = $1 AND NOT is_over RETURNING id", id, note)
    )


async def mark_leaving(database: Database, id: int, target: str, was_paused: bool) -> None:
    note = {"target": target, "was_paused": was_paused}
    await database.rows("UPDATE operations SET arguments = arguments || $2 WHERE id = $1", id, note)


async def mark_done(database: Database, id: int, made: Sequence[str] = ()) -> None:
    query = "UPDATE operations SET is_over = true, snapshot_id = NULL, made = $2"
    await database.rows(f"{query} WHERE id = $1 AND NOT is_over", id, made)


async def mark_failed(
    database: Database, id: int, error: errors.SkerryError, *, unless_begun: bool = False
) -> None:
    """The request id is freed, so that repeating a failed operation tries again."""
    await database.rows(
        """
        UPDATE operations SET is_over = true, snapshot_id = NULL, request_id = NULL, failure = $2
        WHERE id = $1 AND NOT is_over AND NOT (has_begun AND $3)
        """,
        *(id, [error.code.name, error.reason, str(error)], unless_begun),
    )


async def expire(database: Database) -> None:
    query = "DELETE FROM operations WHERE is_over AND create_time < now() - interval '1 day'"
    await database.rows(query)


def _from_row(row: dict[str, Any]) -> Operation:
    return Operation(
        **{**row, "verb": Verb(row["verb"]), "arguments": Arguments(**row["arguments"])}
    )
