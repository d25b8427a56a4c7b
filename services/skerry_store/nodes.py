"""Nodes, as they last described themselves, and what operators have asked of them."""

from dataclasses import dataclass

from skerry.errors import NotFoundError, quoted
from skerry.v1.node_pb2 import Drain, Node
from skerry_store import enrolments
from skerry_store.database import Database

_DESCRIBED = "name, vmm, vcpus, memory_mib, disk_mib, templates, fingerprint"
_COUNT = (
    "(SELECT count(*) FROM sandboxes WHERE node = nodes.name AND is_resident"
    " AND state <> 'deleted')"
)
_SHOWN = (
    f"SELECT {_DESCRIBED}, connected, warm_slots, lost, drain_time IS NOT NULL AS draining,"
    f" {_COUNT} AS sandbox_count FROM nodes WHERE NOT is_deleted"
)


@dataclass(frozen=True)
class Orders:
    draining: set[str]
    deleted: set[str]


@dataclass(frozen=True)
class Memories:
    """What can be restored only on a node with a certain fingerprint."""

    sandboxes: int
    checkpoints: int
    templates: int


async def mark_connected(
    database: Database, node: Node, fingerprint: str, dataplane_address: str
) -> bool:
    """Returns whether it is being drained."""
    columns = f"{_DESCRIBED}, dataplane_address, connected"
    values = "$1, $2, $3, $4, $5, $6, $7, $8, true"
    (row,) = await database.rows(
        f"""
        INSERT INTO nodes ({columns}) VALUES ({values}) ON CONFLICT (name) DO UPDATE
        SET ({columns}) = ({values}), warm_slots = 0, lost = false, is_deleted = false
        RETURNING drain_time
        """,
        *(node.name, node.vmm, node.vcpus, node.memory_mib, node.disk_mib),
        *(list(node.templates), fingerprint, dataplane_address),
    )
    return row["drain_time"] is not None


async def mark_warm_slots(database: Database, counts: dict[str, int]) -> None:
    await database.rows(
        """
        UPDATE nodes SET warm_slots = count FROM unnest($1::text[], $2::int[]) AS _(node, count)
        WHERE name = node AND connected
        """,
        *(list(counts), list(counts.values())),
    )


async def mark_disconnected(database: Database, name: str) -> None:
    await database.rows("UPDATE nodes SET connected = false, warm_slots = 0 WHERE name = $1", name)


async def mark_all_disconnected(database: Database) -> None:
    await database.rows("UPDATE nodes SET connected = false, warm_slots = 0")


async def mark_lost(database: Database, name: str) -> None:
    query = "UPDATE nodes SET connected = false, warm_slots = 0, lost = true WHERE name = $1"
    await database.rows(query, name)


async def mark_draining(database: Database, name: str) -> None:
    changes = f"drain_time = now(), drain_total = {_COUNT}, drain_problem = ''"
    await database.rows(f"UPDATE nodes SET {changes} WHERE name = $1 AND drain_time IS NULL", name)


async def mark_drain_problem(database: Database, name: str, problem: str) -> None:
    await database.rows("UPDATE nodes SET drain_problem = $2 WHERE name = $1", name, problem)


async def mark_undrained(database: Database, name: str) -> None:
    await database.rows("UPDATE nodes SET drain_time = NULL WHERE name = $1", name)


async def mark_deleted(database: Database, name: str) -> None:
    query = "UPDATE nodes SET is_deleted = true, drain_time = NULL WHERE name = $1"
    await database.rows(query, name)
    await enrolments.revoke(database, name)


async def find(database: Database, name: str) -> Node:
    row = None if "\0" in name else await database.row(f"{_SHOWN} AND name = $1", name)
    if row is None:
        raise NotFoundError(
            f"node {quoted(name)} does not exist; `skerry node ls` lists the ones that do",
            "NODE_NOT_FOUND",
        )
    return Node(**row)


async def page(database: Database, after: str, limit: int) -> list[Node]:
    query = f"{_SHOWN} AND name > $1 ORDER BY name LIMIT $2"
    return [Node(**row) for row in await database.rows(query, after, limit)]


async def not_lost(database: Database) -> list[str]:
    return [row["name"] for row in await database.rows("SELECT name FROM nodes WHERE NOT lost")]


async def orders(database: Database) -> Orders:
    """Of the nodes that are connected."""
    query = "SELECT name, is_deleted FROM nodes WHERE connected"
    rows = await database.rows(f"{query} AND (is_deleted OR drain_time IS NOT NULL)")
    deleted = {row["name"] for row in rows if row["is_deleted"]}
    return Orders({row["name"] for row in rows} - deleted, deleted)


async def drain_of(database: Database, name: str) -> Drain | None:
    row = await database.row(
        "SELECT name AS node, drain_time AS start_time, drain_total AS total,"
        " drain_problem AS problem FROM nodes WHERE name = $1 AND drain_time IS NOT NULL",
        name,
    )
    return Drain(**row) if row else None


async def memories_left_without(database: Database, node: Node) -> Memories | None:
    """Nothing, while another node with its fingerprint takes sandboxes."""
    row = await database.row(
        """
        WITH made AS (SELECT id FROM snapshots WHERE fingerprint = $2)
        SELECT
            (SELECT count(*) FROM sandboxes WHERE (node = $1 AND state IN ('running', 'paused'))
                OR (state = 'suspended' AND memory_snapshot IN (TABLE made))) AS sandboxes,
            (SELECT count(*) FROM checkpoints
                WHERE NOT disk_only AND snapshot_id IN (TABLE made)) AS checkpoints,
            (SELECT count(*) FROM templates WHERE snapshot_id IN (TABLE made)) AS templates
        WHERE NOT EXISTS (
            SELECT FROM nodes WHERE name <> $1 AND fingerprint = $2
                AND connected AND drain_time IS NULL AND NOT is_deleted
        )
        """,
        *(node.name, node.fingerprint),
    )
    return Memories(**row) if row else None
