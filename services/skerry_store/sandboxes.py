"""Sandboxes: reads, and one named function for each change."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import Any

import asyncpg

from skerry.errors import NotFoundError, SkerryError
from skerry.internal.v1.controller_pb2 import OfferSlotResponse
from skerry_common import ids
from skerry_store.database import Database
from skerry_store.keys import Caller
from skerry_store.lifecycle import TRANSITIONS, Event, State
from skerry_store.timers import Timers, Times
from skerry_store.volumes import Mount

ID_PREFIX = ids.SANDBOX_PREFIX


@dataclass(frozen=True)
class Spec:
    """What the caller chose."""

    name: str | None
    template: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    env: dict[str, str]
    labels: dict[str, str]
    allow: list[str]
    deny: list[str]
    secrets: list[str]
    checkpoint: str | None
    timers: Timers
    user: str = ""
    cwd: str = ""
    template_version: str | None = None
    volumes: Sequence[Mount] = ()


@dataclass(frozen=True)
class Sandbox:
    id: str
    organisation_id: str
    project_id: str
    parent: str | None
    spec: Spec
    state: State
    node: str | None
    vmm: str | None
    generation: int
    egress_version: int
    applied_egress_version: int
    failure: str | None
    failure_code: str | None
    failure_reason: str | None
    is_resident: bool
    memory_snapshot: str | None
    disk_snapshot: str | None
    create_time: datetime
    active_time: datetime
    disk_checkpoint_time: datetime
    full_checkpoint_time: datetime

    @property
    def times(self) -> Times:
        return Times(
            self.create_time, self.active_time, self.disk_checkpoint_time, self.full_checkpoint_time
        )


@dataclass(frozen=True)
class Heads:
    """A sandbox's latest snapshots. It starts from the memory if there is one, or else the disk."""

    memory_snapshot: str | None = None
    disk_snapshot: str | None = None


@dataclass(frozen=True)
class Route:
    """The little that relaying a call needs to know."""

    id: str
    state: str
    failure: str | None
    node: str | None
    dataplane_address: str | None
    wakes: bool
    user: str
    cwd: str


_SPEC = [field.name for field in fields(Spec)]
_REST = [field.name for field in fields(Sandbox) if field.name != "spec"]
_COLUMNS = ", ".join(f'"{column}"' for column in _SPEC + _REST)
_GONE = {"is_resident": False, **asdict(Heads())}


async def insert(
    database: Database,
    owner: Caller | Sandbox,
    spec: Spec,
    heads: Heads,
    request_id: str = "",
    slot: OfferSlotResponse | None = None,
) -> str | None:
    """Returns the new id, or nothing if the name, the request id or the slot's id is taken.

    An owner that is a sandbox is the parent. With a slot it is placed at once.
    """
    values = {
        "id": slot.slot_id if slot else ids.new(ID_PREFIX),
        "organisation_id": owner.organisation_id,
        "project_id": owner.project_id,
        "parent": owner.id if isinstance(owner, Sandbox) else None,
        "state": State.CREATING,
        "create_request_id": request_id or None,
        **asdict(spec),
        **asdict(heads),
    }
    if slot:
        values |= {"node": slot.node, "vmm": slot.vmm, "generation": 1, "is_resident": True}
    places = ", ".join(f"${n}" for n in range(1, len(values) + 1))
    columns = ", ".join(f'"{column}"' for column in values)
    try:
        row = await database.row(
            f"INSERT INTO sandboxes ({columns}) VALUES ({places})"
            " ON CONFLICT DO NOTHING RETURNING id",
            *values.values(),
        )
    except asyncpg.ForeignKeyViolationError:
        raise NotFoundError("the checkpoint was deleted", "CHECKPOINT_NOT_FOUND") from None
    return row["id"] if row else None


async def get(database: Database, id: str) -> Sandbox:
    (sandbox,) = await _select(database, "id = $1", id)
    return sandbox


async def find(database: Database, caller: Caller, id_or_name: str) -> Sandbox | None:
    return await _first(database, _named(id_or_name), caller.project_id, id_or_name)


async def find_route(database: Database, project_id: str, id_or_name: str) -> Route | None:
    row = await database.row(
        f"""
        SELECT id, state, failure, node, timers -> 'manual_wake' IS DISTINCT FROM 'true' AS wakes,
            "user", cwd, (SELECT dataplane_address FROM nodes WHERE nodes.name = node)
        FROM sandboxes WHERE {_named(id_or_name)}
        """,
        *(project_id, id_or_name),
    )
    return Route(**row) if row else None


async def created_by(database: Database, caller: Caller, request_id: str) -> Sandbox | None:
    condition = "project_id = $1 AND create_request_id = $2"
    return await _first(database, condition, caller.project_id, request_id)


async def deleted_by(
    database: Database, caller: Caller, request_id: str, id_or_name: str
) -> Sandbox | None:
    condition = "project_id = $1 AND delete_request_id = $2 AND $3 IN (id, name)"
    return await _first(database, condition, caller.project_id, request_id, id_or_name)


async def page(
    database: Database, caller: Caller, labels: Mapping[str, str], after: str, limit: int
) -> list[Sandbox]:
    """Newest first, from the sandbox after the one whose id is `after`."""
    condition = "project_id = $1 AND state <> 'deleted'"
    arguments: list[object] = [caller.project_id, limit]
    # Each filter is left out when unused, so that every form of the query gets its own plan.
    if labels:
        arguments.append(dict(labels))
        condition += f" AND labels @> ${len(arguments)}"
    if after:
        arguments.append(after)
        condition += f""" AND (create_time, id) <
            (SELECT create_time, id FROM sandboxes WHERE project_id = $1 AND id = ${len(arguments)})
        """
    order = "ORDER BY create_time DESC, id DESC LIMIT $2"
    return await _select(database, f"{condition} {order}", *arguments)


async def on_node(database: Database, node: str) -> list[Sandbox]:
    return await _select(database, "node = $1 AND is_resident AND state <> 'deleted'", node)


async def unsettled(database: Database, for_seconds: float, limit: int) -> list[str]:
    rows = await database.rows(
        """
        SELECT id FROM sandboxes
        WHERE (state IN ('creating', 'deleting') OR (state = 'suspended' AND is_resident)
                OR (state = 'running' AND applied_egress_version < egress_version))
            AND state_time < now() - make_interval(secs => $1)
            AND (NOT is_resident OR state = 'creating'
                OR (SELECT connected FROM nodes WHERE nodes.name = node))
        ORDER BY state_time LIMIT $2
        """,
        *(for_seconds, limit),
    )
    return [row["id"] for row in rows]


async def mark_placed(database: Database, id: str, node: str, vmm: str) -> int | None:
    """Returns the placement's generation, or nothing if the sandbox is no longer wanted."""
    row = await database.row(
        """
        UPDATE sandboxes SET node = $2, vmm = $3, generation = generation + 1, is_resident = true
        WHERE id = $1 AND state = 'creating' RETURNING generation
        """,
        *(id, node, vmm),
    )
    return row["generation"] if row else None


async def mark_running(database: Database, id: str, generation: int, egress_version: int) -> None:
    placement = {"id": id, "generation": generation}
    await _apply(
        database,
        Event.STARTED,
        placement,
        applied_egress_version=egress_version,
        active_time=datetime.now(UTC),
    )


async def mark_egress_changed(
    database: Database,
    id: str,
    allow: list[str] | None = None,
    deny: list[str] | None = None,
    secrets: list[str] | None = None,
) -> int:
    """What is not given stays as it is. Returns the new version."""
    (row,) = await database.rows(
        """
        UPDATE sandboxes SET allow = coalesce($2, allow), deny = coalesce($3, deny),
            secrets = coalesce($4, secrets), egress_version = egress_version + 1
        WHERE id = $1 RETURNING egress_version
        """,
        *(id, allow, deny, secrets),
    )
    return int(row["egress_version"])


async def mark_egress_applied(database: Database, id: str, version: int) -> None:
    await database.rows(
        "UPDATE sandboxes SET applied_egress_version = $2 WHERE id = $1", id, version
    )


async def mark_paused(database: Database, id: str, *, is_paused: bool) -> None:
    await _apply(database, Event.PAUSED if is_paused else Event.UNPAUSED, {"id": id})


async def mark_suspended(database: Database, sandbox: Sandbox, *, again: bool = False) -> None:
    """The generation moves on, so that the end of its VM is no news."""
    event = Event.STAYED_SUSPENDED if again else Event.SUSPENDED
    await _apply(database, event, {"id": sandbox.id}, generation=sandbox.generation + 1)


async def mark_released(database: Database, id: str) -> None:
    await _set(database, id, is_resident=False)


async def mark_resuming(database: Database, sandbox: Sandbox, node: str, vmm: str) -> None:
    placement = {"node": node, "vmm": vmm, "generation": sandbox.generation + 1}
    await _apply(
        database, Event.REPLACING, {"id": sandbox.id}, **placement, is_resident=True, failure=None
    )


async def mark_replaced(database: Database, id: str, spec: Spec, heads: Heads) -> None:
    sizes = {name: getattr(spec, name) for name in ("vcpus", "memory_mib", "disk_mib")}
    await _set(database, id, **sizes, **asdict(heads))


async def mark_captured(database: Database, id: str, snapshot_id: str, disk_only: bool) -> None:
    memory = {} if disk_only else {"memory_snapshot": snapshot_id}
    await _set(database, id, disk_snapshot=snapshot_id, **memory)


async def mark_active(database: Database, id: str, time: datetime, *, is_due: bool = True) -> None:
    await _set(
        database, id, active_time=time, **({"due_time": datetime.now(UTC)} if is_due else {})
    )


async def mark_schedule_kept(database: Database, id: str, disk_only: bool) -> None:
    """A full checkpoint is one of the disk too."""
    now = datetime.now(UTC)
    await _set(
        database,
        id,
        due_time=now,
        disk_checkpoint_time=now,
        **({} if disk_only else {"full_checkpoint_time": now}),
    )


async def mark_timers_changed(database: Database, id: str, changes: Mapping[str, object]) -> None:
    query = "UPDATE sandboxes SET timers = timers || $2, due_time = now() WHERE id = $1"
    await database.rows(query, id, changes)


async def mark_due(database: Database, seen: Sandbox, time: datetime | None) -> None:
    """Does nothing if its state or its timers have changed since it was `seen`."""
    await database.rows(
        "UPDATE sandboxes SET due_time = $2 WHERE id = $1 AND state = $3 AND timers <@ $4",
        *(seen.id, time, seen.state, asdict(seen.spec.timers)),
    )


async def due(database: Database, limit: int) -> list[str]:
    query = "SELECT id FROM sandboxes WHERE due_time <= $1 AND state <> 'deleted' ORDER BY due_time"
    return [row["id"] for row in await database.rows(f"{query} LIMIT $2", datetime.now(UTC), limit)]


async def mark_start_failed(database: Database, id: str, error: SkerryError) -> None:
    await _apply(database, Event.START_FAILED, {"id": id}, **_failed_create(error), **_GONE)


async def mark_abandoned(database: Database, id: str, error: SkerryError) -> None:
    await _apply(database, Event.ABANDONED, {"id": id}, **_failed_create(error))


async def mark_died(database: Database, id: str, node: str, generation: int, failure: str) -> None:
    """When it was last used is no longer known, so its timers count from now."""
    placement = {"id": id, "node": node, "generation": generation}
    await _apply(database, Event.DIED, placement, failure=failure, active_time=datetime.now(UTC))


async def mark_deleting(database: Database, id: str, request_id: str) -> None:
    await _apply(database, Event.DELETE_REQUESTED, {"id": id}, delete_request_id=request_id or None)


async def mark_deleted(database: Database, id: str) -> None:
    await _apply(database, Event.REMOVED, {"id": id}, **_GONE)


def _failed_create(error: SkerryError) -> dict[str, object]:
    """The request id is freed, so that repeating a failed create tries again."""
    return {
        "failure": str(error),
        "failure_code": error.code.name,
        "failure_reason": error.reason,
        "create_request_id": None,
    }


async def _apply(
    database: Database, event: Event, matching: Mapping[str, object], **changes: object
) -> None:
    """Does nothing unless the row matches and is in a state where the event counts."""
    sources, target = TRANSITIONS[event]
    changes["state"] = target
    terms = [f"{column} = ${n}" for n, column in enumerate([*changes, *matching], start=2)]
    await database.rows(
        f"UPDATE sandboxes SET state_time = clock_timestamp(), due_time = now(),"
        f" {', '.join(terms[: len(changes)])}"
        f" WHERE state = ANY($1) AND {' AND '.join(terms[len(changes) :])}",
        *(list(sources), *changes.values(), *matching.values()),
    )


async def _set(database: Database, id: str, **changes: object) -> None:
    terms = ", ".join(f"{column} = ${n}" for n, column in enumerate(changes, start=2))
    await database.rows(f"UPDATE sandboxes SET {terms} WHERE id = $1", id, *changes.values())


def _named(id_or_name: str) -> str:
    column = "id" if ids.has_form(ID_PREFIX, id_or_name) else "name"
    return f"project_id = $1 AND {column} = $2 AND state <> 'deleted'"


async def _first(database: Database, condition: str, *arguments: object) -> Sandbox | None:
    return next(iter(await _select(database, condition, *arguments)), None)


async def _select(database: Database, condition: str, *arguments: object) -> list[Sandbox]:
    rows = await database.rows(f"SELECT {_COLUMNS} FROM sandboxes WHERE {condition}", *arguments)
    return [_from_row(row) for row in rows]


def _from_row(row: dict[str, Any]) -> Sandbox:
    row["timers"] = Timers(**row["timers"])
    row["volumes"] = tuple(Mount(**each) for each in row["volumes"])
    spec = Spec(*(row.pop(column) for column in _SPEC))
    return Sandbox(spec=spec, state=State(row.pop("state")), **row)
