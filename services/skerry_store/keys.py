"""API keys. Only a key's digest is stored, and that stays, so that a revoked key never returns."""

import hashlib
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from skerry import config
from skerry._pem import read_file
from skerry.errors import FailedPreconditionError, InvalidArgumentError
from skerry.v1.key_pb2 import Key
from skerry.v1.role_pb2 import ROLE_ADMIN, ROLE_OPERATOR
from skerry_common import ids
from skerry_store.database import Database

ID_PREFIX = "key"
DEFAULT_NAME = "default"
# In cluster_secrets.
FIRST_KEY_FILE = "api-key"

_LOCK = 0x536B_6572_7279_04
_STATE = f"""CASE WHEN revoke_time IS NOT NULL THEN {Key.STATE_REVOKED}
    WHEN expire_time <= now() THEN {Key.STATE_EXPIRED} ELSE {Key.STATE_ACTIVE} END"""
# For a query that has the projects as `p`, and begins with the arguments of `Bearer.sight`.
IN_SIGHT = "p.organisation_id = coalesce($1, p.organisation_id) AND p.id = coalesce($2, p.id)"


@dataclass(frozen=True)
class Caller:
    key_id: str
    organisation_id: str
    project_id: str


@dataclass(frozen=True)
class Bearer:
    """A key, with all that its calls need of its project, so that they ask for nothing more."""

    id: str
    organisation_id: str
    project_id: str
    role: int
    state: int
    expire_time: datetime | None
    requests_per_second: int | None
    egress_default: dict[str, list[str]] | None
    egress_ceiling: dict[str, list[str]] | None

    @property
    def caller(self) -> Caller:
        return Caller(self.id, self.organisation_id, self.project_id)

    @property
    def sight(self) -> tuple[str | None, str | None]:
        """The one organisation and the one project that it can see, or nothing for all."""
        return (
            None if self.role >= ROLE_OPERATOR else self.organisation_id,
            None if self.role >= ROLE_ADMIN else self.project_id,
        )


def generate() -> str:
    return f"skr_{secrets.token_hex(32)}"


def read_first(folder: Path) -> str:
    path = folder / FIRST_KEY_FILE
    key = config.decode(read_file(path), "replace").strip()
    if not re.fullmatch(r"skr_[0-9a-f]{64}", key):
        raise InvalidArgumentError(f"{path} holds no API key; `skerry cluster init` makes one")
    return key


async def bearer_of(database: Database, key: str) -> Bearer | None:
    return await _bearer(database, "digest", _digest(key))


async def bearer_with_id(database: Database, id: str) -> Bearer | None:
    return await _bearer(database, "k.id", id)


async def states(database: Database, key_ids: Collection[str]) -> dict[str, int]:
    query = f"SELECT id, {_STATE} AS state FROM api_keys WHERE id = ANY($1)"
    return {row["id"]: row["state"] for row in await database.rows(query, key_ids)}


async def register(database: Database, key: str) -> bool:
    """Makes a new key an operator's, in the default project. False if it has been revoked."""
    async with database.transaction() as transaction:
        await take_turn(transaction)
        if known := await bearer_of(transaction, key):
            return known.state == Key.STATE_ACTIVE
        (project,) = await transaction.rows(
            """
            WITH organisation AS (
                INSERT INTO organisations (id, name) VALUES ($1, $3)
                ON CONFLICT (name) WHERE delete_time IS NULL DO UPDATE SET name = $3 RETURNING id
            )
            INSERT INTO projects (id, organisation_id, name, internal_ranges)
            SELECT $2, id, $3, '{0.0.0.0/0}' FROM organisation
            ON CONFLICT (organisation_id, name) WHERE delete_time IS NULL DO UPDATE SET name = $3
            RETURNING id
            """,
            *(ids.new("org"), ids.new("prj"), DEFAULT_NAME),
        )
        draft = Key(id=ids.new(ID_PREFIX), name="installation", role=ROLE_OPERATOR, secret=key)
        await insert(transaction, project["id"], draft, None)
    return True


async def take_turn(transaction: Database) -> None:
    """Whoever adds or removes a key, a project or an organisation does this first."""
    await transaction.rows("SELECT pg_advisory_xact_lock($1)", _LOCK)


async def insert(
    transaction: Database, project_id: str, draft: Key, expire_time: datetime | None
) -> None:
    await transaction.rows(
        """
        INSERT INTO api_keys
            (organisation_id, project_id, id, name, role, creator, digest, expire_time)
        SELECT organisation_id, id, $2, $3, $4, $5, $6, $7 FROM projects WHERE id = $1
        """,
        *(project_id, draft.id, draft.name, draft.role, draft.creator, _digest(draft.secret)),
        expire_time,
    )


async def count_active(database: Database, project_id: str) -> int:
    query = "SELECT count(*) FROM active_keys WHERE project_id = $1"
    return int((await database.rows(query, project_id))[0]["count"])


async def find(database: Database, seer: Bearer, id: str) -> Key | None:
    return next(iter(await _select(database, seer, "k.id = $3", id)), None)


async def page(
    database: Database, seer: Bearer, project_id: str, with_ended: bool, after: str, limit: int
) -> list[Key]:
    condition = f"""$3 IN ('', p.id) AND ($4 OR {_STATE} = {Key.STATE_ACTIVE}) AND k.id > $5
        ORDER BY k.id LIMIT $6"""
    return await _select(database, seer, condition, project_id, with_ended, after, limit)


async def mark_revoked(transaction: Database, id: str) -> str:
    """That key, or with a project's id all of its keys. Returns the project's id."""
    rows = await transaction.rows(
        """
        UPDATE api_keys SET revoke_time = coalesce(revoke_time, now())
        WHERE $1 IN (id, project_id) RETURNING project_id
        """,
        id,
    )
    lasting = "SELECT FROM active_keys WHERE role = $1 AND expire_time IS NULL LIMIT 1"
    if not await transaction.rows(lasting, ROLE_OPERATOR):
        raise FailedPreconditionError(
            "that would leave no operator's key that never expires; create another first",
            "LAST_OPERATOR",
        )
    return str(rows[0]["project_id"]) if rows else id


async def _bearer(database: Database, column: str, value: object) -> Bearer | None:
    row = await database.row(
        f"""
        SELECT k.id, k.organisation_id, project_id, role, {_STATE} AS state, expire_time,
            (quota -> 'requests_per_second')::bigint AS requests_per_second,
            egress_default, egress_ceiling
        FROM api_keys k JOIN projects p ON p.id = project_id WHERE {column} = $1
        """,
        value,
    )
    return Bearer(**row) if row else None


async def _select(
    database: Database, seer: Bearer, condition: str, *arguments: object
) -> list[Key]:
    rows = await database.rows(
        f"""
        SELECT k.id, k.name, o.name || '/' || p.name AS project, role, {_STATE} AS state, creator,
            k.create_time, expire_time, revoke_time
        FROM api_keys k JOIN projects p ON p.id = project_id
            JOIN organisations o ON o.id = p.organisation_id
        WHERE {IN_SIGHT} AND {condition}
        """,
        *seer.sight,
        *arguments,
    )
    return [Key(**row) for row in rows]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
