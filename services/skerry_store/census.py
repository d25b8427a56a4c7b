"""What each node has and what is on it, for metrics."""

from dataclasses import dataclass

from skerry_store.database import Database
from skerry_store.lifecycle import HAS_VM, State

_TAKE_ROOM = [*HAS_VM, State.CREATING, State.RESUMING]


@dataclass(frozen=True)
class Node:
    name: str
    is_connected: bool
    is_draining: bool
    is_lost: bool
    warm_slots: int
    vcpus: int
    memory_mib: int
    allocated_vcpus: int
    allocated_memory_mib: int


async def of_nodes(database: Database) -> list[Node]:
    rows = await database.rows(
        """
        SELECT
            name, connected AS is_connected, drain_time IS NOT NULL AS is_draining,
            lost AS is_lost, warm_slots, nodes.vcpus, nodes.memory_mib,
            coalesce(taken.vcpus, 0) AS allocated_vcpus,
            coalesce(taken.memory_mib, 0) AS allocated_memory_mib
        FROM nodes LEFT JOIN (
            SELECT node, sum(vcpus) AS vcpus, sum(memory_mib) AS memory_mib FROM sandboxes
            WHERE state <> 'deleted' AND state = ANY($1) GROUP BY node
        ) AS taken ON node = name
        WHERE NOT is_deleted
        """,
        _TAKE_ROOM,
    )
    return [Node(**row) for row in rows]


async def of_sandboxes(database: Database) -> dict[tuple[str, str], int]:
    """By state and node. The node is empty for those that are on none, such as the suspended."""
    rows = await database.rows(
        """
        SELECT state, coalesce(CASE WHEN is_resident THEN node END, '') AS host, count(*)
        FROM sandboxes WHERE state <> 'deleted' GROUP BY state, host
        """
    )
    return {(row["state"], row["host"]): row["count"] for row in rows}
