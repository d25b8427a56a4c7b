"""Snapshots that are durable in the object store."""

from contextlib import suppress
from dataclasses import astuple, dataclass, fields

import asyncpg

from skerry.errors import AbortedError
from skerry_store.database import Database

# A backup holds this, and no object is deleted meanwhile.
BACKUP_LOCK = 0x536B_6572_7279_05


@dataclass(frozen=True)
class Snapshot:
    id: str
    organisation_id: str
    node: str
    fingerprint: str | None
    vcpus: int
    memory_mib: int
    disk_mib: int
    sha256: str
    stems: list[str]


_COLUMNS = ", ".join(field.name for field in fields(Snapshot))


async def insert(transaction: Database, snapshot: Snapshot) -> None:
    """Whatever is to refer to it must do so in the same transaction."""
    query = f"INSERT INTO snapshots ({_COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)"
    await transaction.rows(query, *astuple(snapshot))


async def get(database: Database, id: str) -> Snapshot:
    (row,) = await database.rows(f"SELECT {_COLUMNS} FROM snapshots WHERE id = $1", id)
    return Snapshot(**row)


async def stems_of(database: Database, ids: list[str]) -> set[str]:
    query = "SELECT unnest(stems) AS stem FROM snapshots WHERE id = ANY($1)"
    return {row["stem"] for row in await database.rows(query, ids)}


async def delete_unused(database: Database) -> None:
    """A snapshot is in use while any foreign key refers to it."""
    references = await database.rows(
        """
        SELECT format('NOT EXISTS (SELECT FROM %s WHERE %I = s.id)', conrelid::regclass, attname)
        FROM pg_constraint JOIN pg_attribute ON (attrelid, attnum) = (conrelid, conkey[1])
        WHERE confrelid = 'snapshots'::regclass
        """
    )
    unused = " AND ".join(row["format"] for row in references)
    # If one has come into use since this began, the next pass deletes the rest.
    with suppress(asyncpg.ForeignKeyViolationError):
        await database.rows(f"DELETE FROM snapshots s WHERE {unused}")


async def hold_off_backups(transaction: Database) -> None:
    """Until the transaction ends. It raises if one is being made."""
    await transaction.rows("SET LOCAL idle_in_transaction_session_timeout = '10min'")
    query = "SELECT WHERE pg_try_advisory_xact_lock($1)"
    if not await transaction.rows(query, BACKUP_LOCK):
        raise AbortedError("a backup is being made")


async def existing(database: Database, ids: list[str]) -> set[str]:
    rows = await database.rows("SELECT id FROM snapshots WHERE id = ANY($1)", ids)
    return {row["id"] for row in rows}


async def organisations(database: Database) -> list[str]:
    return [row["id"] for row in await database.rows("SELECT id FROM organisations")]


async def stems_in_use(database: Database, organisation_id: str) -> set[str]:
    query = "SELECT DISTINCT unnest(stems) AS stem FROM snapshots WHERE organisation_id = $1"
    return {row["stem"] for row in await database.rows(query, organisation_id)}
