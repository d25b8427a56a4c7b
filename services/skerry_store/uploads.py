"""Uploads: contexts and images' archives, in chunks, named by their SHA-256."""

from dataclasses import dataclass

import asyncpg

from skerry.errors import NotFoundError
from skerry_store.database import Database

# Every chunk but the last has this size.
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Upload:
    id: int
    sha256: str
    size_bytes: int


async def begin(database: Database, project_id: str) -> int:
    query = "INSERT INTO uploads (project_id) VALUES ($1) RETURNING id"
    return int((await database.rows(query, project_id))[0]["id"])


async def append(database: Database, id: int, number: int, data: bytes) -> int:
    """Returns the size of all of the project's uploads."""
    rows = await database.rows(
        """
        WITH grown AS (
            UPDATE uploads SET size_bytes = size_bytes + length($3::bytea), use_time = now()
            WHERE id = $1 RETURNING id, project_id
        ), stored AS (INSERT INTO upload_chunks SELECT id, $2, $3 FROM grown)
        SELECT sum(size_bytes) FROM uploads JOIN grown USING (project_id)
        """,
        *(id, number, data),
    )
    if rows[0]["sum"] is None:
        raise _expired()
    return int(rows[0]["sum"]) + len(data)


async def mark_whole(database: Database, id: int, sha256: str) -> None:
    try:
        await database.rows("UPDATE uploads SET sha256 = $2 WHERE id = $1", id, sha256)
    except asyncpg.UniqueViolationError:
        await delete(database, id)


async def mark_aliased(database: Database, id: int, alias: str) -> None:
    await database.rows(
        """
        INSERT INTO upload_aliases SELECT project_id, $2, id FROM uploads WHERE id = $1
        ON CONFLICT (project_id, alias) DO UPDATE SET upload_id = $1
        """,
        *(id, alias),
    )


async def use(database: Database, project_id: str, sha256_or_alias: str) -> Upload | None:
    row = await database.row(
        """
        UPDATE uploads SET use_time = now() WHERE project_id = $1 AND (sha256 = $2
            OR id = (SELECT upload_id FROM upload_aliases WHERE project_id = $1 AND alias = $2))
        RETURNING id, sha256, size_bytes
        """,
        *(project_id, sha256_or_alias),
    )
    return Upload(**row) if row else None


async def read_chunk(database: Database, id: int, number: int) -> bytes:
    query = "SELECT data FROM upload_chunks WHERE upload_id = $1 AND number = $2"
    if row := await database.row(query, id, number):
        return bytes(row["data"])
    raise _expired()


async def read_listing(database: Database, id: int) -> bytes | None:
    row = await database.row("SELECT listing FROM uploads WHERE id = $1", id)
    return row["listing"] if row else None


async def save_listing(database: Database, id: int, listing: bytes) -> None:
    await database.rows("UPDATE uploads SET listing = $2 WHERE id = $1", id, listing)


async def delete(database: Database, id: int) -> None:
    await database.rows("DELETE FROM uploads WHERE id = $1", id)


async def delete_oldest(database: Database, project_id: str) -> bool:
    """Spares what has been used since shortly before any running build began."""
    rows = await database.rows(
        """
        DELETE FROM uploads WHERE id = (
            SELECT id FROM uploads WHERE project_id = $1 AND use_time + interval '1 minute' < (
                SELECT coalesce(min(create_time), now()) FROM builds
                WHERE project_id = $1 AND state = 'running'
            ) ORDER BY use_time LIMIT 1
        ) RETURNING 1
        """,
        project_id,
    )
    return bool(rows)


async def expire(database: Database) -> None:
    await database.rows("DELETE FROM uploads WHERE use_time < now() - interval '1 day'")


def _expired() -> NotFoundError:
    return NotFoundError("the upload is no longer kept; send it again", "UPLOAD_NOT_FOUND")
