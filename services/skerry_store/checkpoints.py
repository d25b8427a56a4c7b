"""Checkpoints: the names and ids by which users know snapshots."""

from dataclasses import asdict, dataclass, fields
from datetime import datetime, timedelta
from typing import Any

from skerry.v1 import checkpoint_pb2
from skerry_common import ids
from skerry_store import positions
from skerry_store.database import Database
from skerry_store.keys import Caller

ID_PREFIX = "ckp"


@dataclass(frozen=True)
class Draft:
    project_id: str
    sandbox_id: str
    name: str | None
    snapshot_id: str
    disk_only: bool
    scheduled: bool
    cpu_mark: str
    disk_mark: str
    stored_bytes: int
    freeze_seconds: float


@dataclass(frozen=True)
class Checkpoint(Draft):
    id: str
    create_time: datetime
    vcpus: int
    memory_mib: int
    disk_mib: int

    def to_message(self) -> checkpoint_pb2.Checkpoint:
        same = ("id", "name", "disk_only", "scheduled", "stored_bytes", "create_time")
        values: dict[str, Any] = {
            name: getattr(self, name) for name in (*same, "vcpus", "memory_mib", "disk_mib")
        }
        values["freeze"] = timedelta(seconds=self.freeze_seconds)
        return checkpoint_pb2.Checkpoint(sandbox=self.sandbox_id, **values)


_DRAFT = [field.name for field in fields(Draft)]


async def insert(transaction: Database, draft: Draft) -> str:
    id, places = ids.new(ID_PREFIX), ", ".join(f"${n}" for n in range(1, len(_DRAFT) + 2))
    query = f"INSERT INTO checkpoints (id, {', '.join(_DRAFT)}) VALUES ({places})"
    await transaction.rows(query, id, *asdict(draft).values())
    return id


async def find(
    database: Database, project_id: str, id_or_name: str, sandbox_id: str | None = None
) -> list[Checkpoint]:
    """Up to two, which is enough to tell that a name is ambiguous."""
    column = "c.id" if ids.has_form(ID_PREFIX, id_or_name) else "name"
    condition = f"project_id = $1 AND {column} = $2 AND sandbox_id = coalesce($3, sandbox_id)"
    return await _select(database, f"{condition} LIMIT 2", project_id, id_or_name, sandbox_id)


async def page(
    database: Database, caller: Caller, sandbox_id: str | None, name: str, after: str, limit: int
) -> list[Checkpoint]:
    """Newest first. `after` is the position of the last one seen, which may be deleted by now."""
    condition = f"""project_id = $1 AND sandbox_id = coalesce($2, sandbox_id)
        AND $5 IN ('', name) AND ($3 = '' OR {positions.in_sql("c")} < $3 COLLATE "C")
        ORDER BY create_time DESC, c.id COLLATE "C" DESC LIMIT $4"""
    return await _select(database, condition, caller.project_id, sandbox_id, after, limit, name)


async def latest(database: Database, sandbox_id: str, *, full: bool) -> Checkpoint | None:
    condition = "sandbox_id = $1 AND NOT (disk_only AND $2) ORDER BY create_time DESC LIMIT 1"
    return next(iter(await _select(database, condition, sandbox_id, full)), None)


async def mark_unnamed(transaction: Database, project_id: str, name: str) -> None:
    query = "UPDATE checkpoints SET name = NULL WHERE project_id = $1 AND name = $2"
    await transaction.rows(query, project_id, name)


async def delete(transaction: Database, id: str) -> None:
    await transaction.rows("DELETE FROM checkpoints WHERE id = $1", id)


async def retain(transaction: Database, sandbox_id: str, disk_only: bool, kept: int) -> None:
    """Deletes the oldest that a schedule took."""
    await transaction.rows(
        """
        DELETE FROM checkpoints WHERE id IN (
            SELECT id FROM checkpoints WHERE sandbox_id = $1 AND scheduled AND disk_only = $2
            ORDER BY create_time DESC OFFSET $3
        )
        """,
        *(sandbox_id, disk_only, kept),
    )


async def _select(database: Database, condition: str, *arguments: object) -> list[Checkpoint]:
    rows = await database.rows(
        "SELECT c.*, vcpus, memory_mib, disk_mib FROM checkpoints c"
        f" JOIN snapshots s ON s.id = snapshot_id WHERE {condition}",
        *arguments,
    )
    return [Checkpoint(**row) for row in rows]
