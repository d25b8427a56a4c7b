"""Applies the numbered SQL files in `migrations/`, each once, in order."""

from pathlib import Path

import asyncpg

from skerry.errors import FailedPreconditionError
from skerry_common.formats import Format

MIGRATIONS = Path(__file__).parent / "migrations"
_LOCK = 0x536B_6572_7279_01


def schema(folder: Path = MIGRATIONS) -> Format:
    return Format("schema", max(_scripts(folder)))


async def applied(connection: "asyncpg.Connection[asyncpg.Record]") -> int:
    return int(await connection.fetchval("SELECT coalesce(max(number), 0) FROM migrations"))


async def migrate(
    connection: "asyncpg.Connection[asyncpg.Record]", folder: Path = MIGRATIONS
) -> None:
    """All of the pending ones are applied, or none. Several processes may call this at once."""
    scripts = _scripts(folder)
    try:
        async with connection.transaction():
            await connection.execute("SELECT pg_advisory_xact_lock($1)", _LOCK)
            await connection.execute(
                "CREATE TABLE IF NOT EXISTS migrations ("
                "number integer PRIMARY KEY, apply_time timestamptz NOT NULL DEFAULT now())"
            )
            current = await applied(connection)
            schema(folder).check(current, "the database")
            for number in sorted(number for number in scripts if number > current):
                await connection.execute(scripts[number].read_text())
                await connection.execute("INSERT INTO migrations VALUES ($1)", number)
    except (asyncpg.SyntaxOrAccessError, asyncpg.ReadOnlySQLTransactionError) as error:
        raise FailedPreconditionError(
            f"Skerry's tables cannot be made ({error}); give it an empty database that it owns"
        ) from None


def _scripts(folder: Path) -> dict[int, Path]:
    scripts: dict[int, Path] = {}
    for path in sorted(folder.glob("*.sql")):
        if (other := scripts.setdefault(int(path.name.partition("_")[0]), path)) != path:
            raise FailedPreconditionError(f"{other.name} and {path.name} have one number; fix that")
    return scripts
