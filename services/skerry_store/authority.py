"""The root certificate that guests trust, and its encrypted key."""

from skerry_store.database import Database


async def get(database: Database) -> tuple[str, bytes] | None:
    row = await database.row("SELECT certificate, ciphertext FROM authority")
    return (row["certificate"], row["ciphertext"]) if row else None


async def insert(database: Database, certificate: str, sealed: bytes) -> None:
    """The first one stays."""
    query = "INSERT INTO authority VALUES (true, $1, $2) ON CONFLICT DO NOTHING"
    await database.rows(query, certificate, sealed)


async def lock(transaction: Database, *, is_shared: bool) -> bytes:
    """Returns the encrypted key. Whoever seals a value shares the lock. A rotation does not."""
    query = f"SELECT ciphertext FROM authority FOR {'SHARE' if is_shared else 'UPDATE'}"
    (row,) = await transaction.rows(query)
    return bytes(row["ciphertext"])


async def mark_resealed(transaction: Database, sealed: bytes) -> None:
    await transaction.rows("UPDATE authority SET ciphertext = $1", sealed)
