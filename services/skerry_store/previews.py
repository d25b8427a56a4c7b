"""Preview links. Only a token's digest is stored."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from skerry_store.database import Database

ID_PREFIX = "prv"


@dataclass(frozen=True)
class Preview:
    id: str
    project_id: str
    sandbox_id: str
    port: int
    digest: bytes
    request_id: str | None
    create_time: datetime
    expire_time: datetime
    key_id: str


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


async def lock(transaction: Database, sandbox_id: str) -> None:
    """Makes creates for one sandbox take turns."""
    await transaction.rows(
        "SELECT pg_advisory_xact_lock(hashtext('previews'), hashtext($1))", sandbox_id
    )


async def insert(
    transaction: Database,
    id: str,
    sandbox_id: str,
    port: int,
    token: str,
    ttl: timedelta,
    request_id: str,
    key_id: str,
) -> Preview:
    (row,) = await transaction.rows(
        """
        INSERT INTO previews
            (id, project_id, sandbox_id, port, digest, request_id, expire_time, key_id)
        SELECT $1, project_id, id, $3, $4, nullif($5, ''), least(
            now() + $6, (SELECT expire_time FROM api_keys WHERE id = $7)
        ), $7 FROM sandboxes WHERE id = $2 RETURNING *
        """,
        *(id, sandbox_id, port, digest(token), request_id, ttl, key_id),
    )
    return Preview(**row)


async def opened_by(database: Database, tokens: Iterable[str]) -> list[Preview]:
    return await _live(database, "digest = ANY($1)", [digest(token) for token in tokens])


async def is_live(database: Database, id: str) -> bool:
    return bool(await _live(database, "id = $1", id))


async def find(database: Database, sandbox_id: str, id: str) -> Preview | None:
    found = await _live(database, "sandbox_id = $1 AND id = $2", sandbox_id, id)
    return found[0] if found else None


async def page(database: Database, sandbox_id: str, after: str, limit: int) -> list[Preview]:
    condition = """sandbox_id = $1 AND id > $2 COLLATE "C" ORDER BY id COLLATE "C" LIMIT $3"""
    return await _live(database, condition, sandbox_id, after, limit)


async def delete(transaction: Database, sandbox_id: str, id: str) -> bool:
    query = "DELETE FROM previews WHERE sandbox_id = $1 AND id = $2 RETURNING id"
    return bool(await transaction.rows(query, sandbox_id, id))


async def expire(database: Database) -> None:
    await database.rows("DELETE FROM previews WHERE expire_time <= now()")


async def _live(database: Database, condition: str, *arguments: object) -> list[Preview]:
    rows = await database.rows(
        f"""
        SELECT * FROM previews WHERE expire_time > now()
            AND EXISTS (SELECT FROM active_keys WHERE id = key_id)
            AND (SELECT state FROM sandboxes s WHERE s.id = sandbox_id) <> 'deleted' AND {condition}
        """,
        *arguments,
    )
    return [Preview(**row) for row in rows]
