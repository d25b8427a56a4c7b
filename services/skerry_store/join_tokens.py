"""The tokens with which nodes may join."""

from datetime import datetime

from skerry.v1.cluster_pb2 import JoinToken
from skerry_store.database import Database

ID_PREFIX = "jtk"

_PUBLIC = "id, node, reusable, use_count, create_time, expire_time"
_LIVE = "NOT is_revoked AND expire_time > now()"


async def insert(
    database: Database, id: str, node: str, expire_time: datetime, *, reusable: bool
) -> JoinToken:
    """One that has this id already is returned as it is."""
    await database.rows("DELETE FROM join_tokens WHERE expire_time < now() - interval '2 days'")
    (row,) = await database.rows(
        f"""
        INSERT INTO join_tokens (id, node, reusable, expire_time) VALUES ($1, $2, $3, $4)
        ON CONFLICT (id) DO UPDATE SET id = excluded.id RETURNING {_PUBLIC}
        """,
        *(id, node, reusable, expire_time),
    )
    return JoinToken(**row)


async def find(database: Database, id: str) -> JoinToken | None:
    row = await database.row(f"SELECT {_PUBLIC} FROM join_tokens WHERE id = $1 AND {_LIVE}", id)
    return JoinToken(**row) if row else None


async def lock(transaction: Database, id: str) -> JoinToken | None:
    query = f"SELECT {_PUBLIC} FROM join_tokens WHERE id = $1 AND {_LIVE} FOR UPDATE"
    row = await transaction.row(query, id)
    return JoinToken(**row) if row else None


async def page(database: Database, after: str, limit: int) -> list[JoinToken]:
    query = f"SELECT {_PUBLIC} FROM join_tokens WHERE id > $1 AND {_LIVE} ORDER BY id LIMIT $2"
    return [JoinToken(**row) for row in await database.rows(query, after, limit)]


async def mark_used(transaction: Database, id: str) -> None:
    await transaction.rows("UPDATE join_tokens SET use_count = use_count + 1 WHERE id = $1", id)


async def mark_revoked(database: Database, id: str) -> bool:
    query = f"UPDATE join_tokens SET is_revoked = true WHERE id = $1 AND {_LIVE} RETURNING id"
    return bool(await database.rows(query, id))
