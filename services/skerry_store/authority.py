"""The root certificate that guests trust, and its encrypted key."""

from skerry_store.database import Database


async def get(database: Database) -> tuple[str, bytes] | None:
    row = await database.row("SELECT certificate, ciphertext FROM authority")
    return (row["certificate"], row["ciphertext"]) if row else None


async def insert(database: Database, certificate: str, sealed: bytes) -> None:
    """The first one stays."""
    query = "INSERT INTO authority VALUES (true, $1, $2) ON CONFLICT DO NOTHING"
    await database.rows(query, certificate, sealed)


async def mark_resealed(transaction: Database, sealed: bytes) -> None:
    await transaction.rows("UPDATE authority SET ciphertext = $1", sealed)
