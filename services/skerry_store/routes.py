"""The little that letting a call in, and relaying it, needs to know."""

from dataclasses import dataclass
from typing import Any

from skerry.v1.role_pb2 import ROLE_MEMBER
from skerry_store import sandboxes
from skerry_store.database import Database
from skerry_store.keys import Caller

_KEYS_TRIED = 32
# By the prefix of an id: a row with its owner and its ingress.
_OWNED = {
    "sbx": "organisation_id, project_id, ingress FROM sandboxes t WHERE state <> 'deleted' AND",
    "vol": "organisation_id, project_id FROM volumes t JOIN projects p ON p.id = project_id WHERE",
    "prj": "organisation_id, id AS project_id FROM projects t WHERE",
}


@dataclass(frozen=True)
class Route:
    id: str
    state: str
    failure: str | None
    node: str | None
    dataplane_address: str | None
    wakes: bool
    user: str
    cwd: str


async def find(database: Database, project_id: str, id_or_name: str) -> Route | None:
    """One that is suspended only on its way to another node counts as resuming."""
    row = await database.row(
        f"""
        SELECT CASE WHEN state = 'suspended' AND EXISTS (
                SELECT FROM operations o
                WHERE sandbox_id = sandboxes.id AND NOT is_over AND verb = 'move' AND has_begun
            ) THEN 'resuming' ELSE state END AS state,
            id, failure, node, timers -> 'manual_wake' IS DISTINCT FROM 'true' AS wakes,
            "user", cwd, (SELECT dataplane_address FROM nodes WHERE nodes.name = node)
        FROM sandboxes WHERE {sandboxes.named(id_or_name)}
        """,
        *(project_id, id_or_name),
    )
    return Route(**row) if row else None


async def owner_and_ingress(database: Database, id: str) -> tuple[Caller, dict[str, Any]] | None:
    """Of a sandbox, a volume or a project. The caller has no key."""
    row = await database.row(f"SELECT {_OWNED[id.partition('-')[0]]} t.id = $1", id)
    if row is None:
        return None
    return Caller("", row["organisation_id"], row["project_id"]), row.get("ingress", {})


async def token_makers(database: Database, sandbox_id: str, limit: int) -> list[tuple[str, str]]:
    """The sandbox's id with that of each key that can make its token. With no id: the latest.

    Projects take turns then, so that one with many keys does not crowd the others out.
    """
    condition, extra = ("AND id = $4", [sandbox_id]) if sandbox_id else ("", [])
    rows = await database.rows(
        f"""
        SELECT s.id, k.id AS key_id FROM (
            SELECT id, project_id, state_time FROM sandboxes WHERE state <> 'deleted' {condition}
            ORDER BY state_time DESC LIMIT $1
        ) s, LATERAL (
            SELECT id FROM active_keys WHERE project_id = s.project_id AND role >= $2
            ORDER BY create_time DESC LIMIT $3
        ) k ORDER BY row_number() OVER (PARTITION BY project_id ORDER BY state_time DESC) LIMIT $1
        """,
        *(limit, ROLE_MEMBER, limit if sandbox_id else _KEYS_TRIED, *extra),
    )
    return [(row["id"], row["key_id"]) for row in rows]
