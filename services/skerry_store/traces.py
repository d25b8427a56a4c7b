"""The trace of each sandbox's create."""

from skerry_store.database import Database
from skerry_store.keys import Caller


async def save(database: Database, id: str, trace: bytes) -> None:
    await database.rows("INSERT INTO sandbox_traces VALUES ($1, $2)", id, trace)


async def find(database: Database, caller: Caller, id: str) -> bytes | None:
    row = await database.row(
        "SELECT trace FROM sandbox_traces JOIN sandboxes ON id = sandbox_id"
        " WHERE project_id = $1 AND id = $2",
        *(caller.project_id, id),
    )
    return row["trace"] if row else None
