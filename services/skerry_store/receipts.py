"""Receipts, by which a change that is asked for twice is made once."""

from skerry_common import ids
from skerry_store.database import Database


async def claim(transaction: Database, *subject: str, request_id: str) -> bool:
    """False if this request was carried out before. One with no id is always new."""
    if not request_id:
        return True
    query = "INSERT INTO receipts (id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING id"
    return bool(await transaction.rows(query, ids.derived("rcp", *subject, request_id)))


async def has(database: Database, *subject: str, request_id: str) -> bool:
    query = "SELECT FROM receipts WHERE id = $1"
    return bool(await database.rows(query, ids.derived("rcp", *subject, request_id)))


async def expire(database: Database) -> None:
    await database.rows("DELETE FROM receipts WHERE store_time < now() - interval '2 days'")
