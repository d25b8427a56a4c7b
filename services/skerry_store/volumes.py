"""Volumes, and who holds them. A lock is an entry in a sandbox's row, and ends with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from skerry.errors import FailedPreconditionError, NotFoundError, quoted
from skerry.v1 import volume_pb2
from skerry_common import ids
from skerry_store.database import Database

ID_PREFIX = "vol"
NOT_FLUSHED = "VOLUME_NOT_FLUSHED"


@dataclass(frozen=True)
class Mount:
    volume: str
    path: str
    read_only: bool
    is_clone: bool = False
    # A clone takes as much of its project's storage again.
    size_mib: int = 0

    @property
    def writes_back(self) -> bool:
        return not (self.read_only or self.is_clone)


@dataclass(frozen=True)
class Volume:
    id: str
    name: str
    size_mib: int
    snapshot_id: str | None
    writers: list[str]
    readers: list[str]
    create_time: datetime
    update_time: datetime

    def to_message(self) -> volume_pb2.Volume:
        same = ("id", "name", "size_mib", "readers", "create_time", "update_time")
        values: dict[str, Any] = {name: getattr(self, name) for name in same}
        return volume_pb2.Volume(writer="".join(self.writers), **values)


def as_clones(mounts: Sequence[Mount]) -> tuple[Mount, ...]:
    return tuple(replace(mount, is_clone=True) for mount in mounts)


async def insert(transaction: Database, project_id: str, name: str, size_mib: int) -> bool:
    """False if the name is taken."""
    query = "INSERT INTO volumes (id, project_id, name, size_mib) VALUES ($1, $2, $3, $4)"
    values = ids.new(ID_PREFIX), project_id, name, size_mib
    return bool(await transaction.rows(f"{query} ON CONFLICT DO NOTHING RETURNING id", *values))


async def find(database: Database, project_id: str, id_or_name: str) -> Volume:
    column = "id" if ids.has_form(ID_PREFIX, id_or_name) else "name"
    if "\0" not in id_or_name:
        for volume in await _select(database, f"{column} = $2", project_id, id_or_name):
            return volume
    raise NotFoundError(
        f"volume {quoted(id_or_name)} does not exist; `skerry volume create` makes one",
        "VOLUME_NOT_FOUND",
    )


async def page(database: Database, project_id: str, after: str, limit: int) -> list[Volume]:
    return await _select(database, "name > $2 ORDER BY name LIMIT $3", project_id, after, limit)


async def claim(transaction: Database, project_id: str, id: str, mounts: Sequence[Mount]) -> None:
    """For a sandbox that this transaction has inserted. It raises if a volume cannot be had."""
    for mount in sorted((each for each in mounts if not each.is_clone), key=lambda m: m.volume):
        volume = await _lock(transaction, project_id, mount.volume)
        rivals = volume.writers if mount.read_only else [*volume.writers, *volume.readers]
        _refuse_if_held(volume, [rival for rival in rivals if rival != id])


async def delete(transaction: Database, project_id: str, id: str) -> None:
    volume = await _lock(transaction, project_id, id)
    _refuse_if_held(volume, [*volume.writers, *volume.readers])
    await transaction.rows("DELETE FROM volumes WHERE id = $1", id)


async def mark_written(transaction: Database, id: str, snapshot_id: str) -> None:
    query = "UPDATE volumes SET snapshot_id = $2, update_time = now() WHERE id = $1"
    await transaction.rows(query, id, snapshot_id)


async def release(transaction: Database, project_id: str, id: str) -> None:
    """From the holders that are being deleted. It raises if that would leave a writer."""
    held = await transaction.rows(
        """
        SELECT id, slot - 1 AS slot
        FROM sandboxes, jsonb_array_elements(volumes) WITH ORDINALITY AS each (mount, slot)
        WHERE project_id = $1 AND state = 'deleting' AND mount ->> 'volume' = $2
        """,
        *(project_id, id),
    )
    for row in held:
        await mark_detached(transaction, row["id"], row["slot"])
    volume = await find(transaction, project_id, id)
    _refuse_if_held(volume, volume.writers)


async def mark_detached(transaction: Database, sandbox_id: str, slot: int) -> bool:
    """False if it was already. What the sandbox still has is a copy, and is never stored again."""
    query = "UPDATE sandboxes SET volumes = jsonb_set(volumes, $2, 'true')"
    condition = "id = $1 AND volumes #> $2 = 'false' RETURNING id"
    flag = [str(slot), "is_clone"]
    return bool(await transaction.rows(f"{query} WHERE {condition}", sandbox_id, flag))


async def mark_unflushed(database: Database, sandbox_id: str) -> None:
    query = "UPDATE sandboxes SET failure_reason = $2 WHERE id = $1"
    await database.rows(query, sandbox_id, NOT_FLUSHED)


async def _lock(transaction: Database, project_id: str, id: str) -> Volume:
    """It is read in a second statement, which sees whoever had the row's lock before."""
    await transaction.rows("SELECT FROM volumes WHERE id = $1 FOR UPDATE", id)
    return await find(transaction, project_id, id)


def _refuse_if_held(volume: Volume, holders: list[str]) -> None:
    if holders:
        use = "written" if holders[0] in volume.writers else "read"
        raise FailedPreconditionError(
            f"volume {volume.name} is being {use} by sandbox {holders[0]}; delete that first",
            "VOLUME_IN_USE",
        )


def _holders(read_only: str) -> str:
    return f"""ARRAY(
        SELECT s.id FROM sandboxes s WHERE state <> 'deleted' AND s.volumes @> jsonb_build_array(
            jsonb_build_object('volume', v.id, 'read_only', {read_only}, 'is_clone', false)
        ) ORDER BY s.create_time
    )"""


async def _select(database: Database, condition: str, *arguments: object) -> list[Volume]:
    rows = await database.rows(
        "SELECT id, name, size_mib, snapshot_id, create_time, update_time,"
        f" {_holders('false')} AS writers, {_holders('true')} AS readers"
        f" FROM volumes v WHERE project_id = $1 AND {condition}",
        *arguments,
    )
    return [Volume(**row) for row in rows]
