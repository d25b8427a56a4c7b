"""Which machine holds each node's name. A node's certificates count only while its row lasts."""

from collections.abc import Collection

from skerry.errors import PermissionDeniedError
from skerry_store.database import Database

ID_PREFIX = "enr"


async def claim(
    transaction: Database, node: str, id: str, keys_digest: bytes, join_token_id: str
) -> str | None:
    """Returns the id under which these keys hold the name, or nothing if others do."""
    row = await transaction.row(
        """
        INSERT INTO enrolments (node, id, keys_digest, join_token_id) VALUES ($1, $2, $3, $4)
        ON CONFLICT (node) DO UPDATE SET node = $1 WHERE enrolments.keys_digest = $3 RETURNING id
        """,
        *(node, id, keys_digest, join_token_id),
    )
    return row["id"] if row else None


async def ids_of(database: Database, nodes: Collection[str]) -> set[str]:
    rows = await database.rows("SELECT id FROM enrolments WHERE node = ANY($1)", list(nodes))
    return {row["id"] for row in rows}


async def check(database: Database, node: str, id: str) -> None:
    if id not in await ids_of(database, [node]):
        raise PermissionDeniedError(
            f"node {node} has been removed; join again with `skerry up --join TOKEN`",
            "NODE_REMOVED",
        )


async def revoke(database: Database, node: str) -> None:
    """Ends all of the node's certificates, and frees its name."""
    await database.rows("DELETE FROM enrolments WHERE node = $1", node)
