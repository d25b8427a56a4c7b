"""Sandboxes whose node is lost.

Such a row keeps its node and its generation, so if the node comes back before anything else is done
with the sandbox, it goes on as it was. Whatever takes it away from that node ends its `lost_state`
in the same statement, and the node's copy is stale from then on.
"""

from dataclasses import dataclass

from skerry_store import sandboxes
from skerry_store.database import Database
from skerry_store.lifecycle import HAS_VM, State


@dataclass(frozen=True)
class Placement:
    id: str
    generation: int
    state: State
    lost_state: State


def cause(node: str) -> str:
    return f"its node, {node}, is lost"


async def mark_lost(transaction: Database, node: str) -> int:
    """Returns how many sandboxes have failed by it."""
    rows = await transaction.rows(
        """
        UPDATE sandboxes SET lost_state = state
        WHERE node = $1 AND is_resident AND state <> 'deleted' AND lost_state IS NULL
        RETURNING id, generation, state
        """,
        node,
    )
    awake = [row for row in rows if row["state"] in HAS_VM]
    for row in awake:
        await sandboxes.mark_died(transaction, row["id"], node, row["generation"], cause(node))
    return len(awake)


async def mark_returned(transaction: Database, node: str) -> list[Placement]:
    rows = await transaction.rows(
        """
        UPDATE sandboxes SET lost_state = NULL FROM (
            SELECT id, lost_state FROM sandboxes
            WHERE node = $1 AND state <> 'deleted' AND lost_state IS NOT NULL FOR UPDATE
        ) old WHERE sandboxes.id = old.id RETURNING old.id, generation, state, old.lost_state
        """,
        node,
    )
    return [
        Placement(row["id"], row["generation"], State(row["state"]), State(row["lost_state"]))
        for row in rows
    ]


async def mark_again(database: Database, id: str) -> None:
    query = "UPDATE sandboxes SET lost_state = 'resuming' WHERE id = $1 AND state = 'failed'"
    await database.rows(query, id)


async def mark_given_up(database: Database, id: str) -> bool:
    """False if its node has come back."""
    query = "UPDATE sandboxes SET is_resident = false, lost_state = NULL"
    condition = "id = $1 AND lost_state IS NOT NULL"
    return bool(await database.rows(f"{query} WHERE {condition} RETURNING id", id))


async def restorable(database: Database, rest_seconds: float, limit: int) -> list[str]:
    """Those that asked for it, have more than their template, and were not tried just now."""
    rows = await database.rows(
        """
        SELECT id FROM sandboxes s
        WHERE lost_state IS NOT NULL AND state = 'failed' AND restore_if_lost
            AND lost_state <> 'failed' AND disk_snapshot IS NOT NULL
            AND NOT EXISTS (
                SELECT FROM templates WHERE s.disk_snapshot IN (snapshot_id, unstarted_snapshot_id)
            )
            AND NOT EXISTS (
                SELECT FROM operations WHERE sandbox_id = s.id AND verb = 'restore'
                    AND (NOT is_over OR create_time > now() - make_interval(secs => $1))
            )
        ORDER BY state_time LIMIT $2
        """,
        *(rest_seconds, limit),
    )
    return [row["id"] for row in rows]
