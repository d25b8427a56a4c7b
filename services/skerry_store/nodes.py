"""Nodes, as they last described themselves."""

from skerry.v1.node_pb2 import Node
from skerry_store.database import Database

_PUBLIC = "name, connected, vmm, vcpus, memory_mib, disk_mib, templates"


async def mark_connected(database: Database, node: Node, dataplane_address: str) -> None:
    await database.rows(
        f"""
        INSERT INTO nodes ({_PUBLIC}, dataplane_address) VALUES ($1, true, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (name) DO UPDATE
        SET ({_PUBLIC}, dataplane_address) = ($1, true, $2, $3, $4, $5, $6, $7), warm_slots = 0
        """,
        *(node.name, node.vmm, node.vcpus, node.memory_mib, node.disk_mib),
        *(list(node.templates), dataplane_address),
    )


async def mark_warm_slots(database: Database, name: str, count: int) -> None:
    await database.rows(
        "UPDATE nodes SET warm_slots = $2 WHERE name = $1 AND connected", name, count
    )


async def mark_disconnected(database: Database, name: str) -> None:
    await database.rows("UPDATE nodes SET connected = false, warm_slots = 0 WHERE name = $1", name)


async def mark_all_disconnected(database: Database) -> None:
    await database.rows("UPDATE nodes SET connected = false, warm_slots = 0")


async def page(database: Database, after: str, limit: int) -> list[Node]:
    query = f"SELECT {_PUBLIC}, warm_slots FROM nodes WHERE name > $1 ORDER BY name LIMIT $2"
    return [Node(**row) for row in await database.rows(query, after, limit)]
