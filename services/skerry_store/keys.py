"""API keys. Only a key's digest is stored."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from skerry import config
from skerry._pem import read_file
from skerry.errors import InvalidArgumentError
from skerry.v1.role_pb2 import ROLE_OPERATOR
from skerry_common import ids
from skerry_store.database import Database

DEFAULT_NAME = "default"
# In cluster_secrets.
FIRST_KEY_FILE = "api-key"


@dataclass(frozen=True)
class Caller:
    key_id: str
    organisation_id: str
    project_id: str


def generate() -> str:
    return f"skr_{secrets.token_hex(32)}"


def read_first(folder: Path) -> str:
    path = folder / FIRST_KEY_FILE
    key = config.decode(read_file(path), "replace").strip()
    if not re.fullmatch(r"skr_[0-9a-f]{64}", key):
        raise InvalidArgumentError(f"{path} holds no API key; `skerry cluster init` makes one")
    return key


async def authenticate(database: Database, key: str) -> tuple[Caller, int] | None:
    """Returns the caller, and its role."""
    row = await database.row(
        "SELECT id AS key_id, organisation_id, project_id, role FROM api_keys WHERE digest = $1",
        _digest(key),
    )
    if row is None:
        return None
    role = row.pop("role")
    return Caller(**row), role


async def register(
    database: Database, key: str, organisation: str = DEFAULT_NAME, project: str = DEFAULT_NAME
) -> None:
    """Makes the organisation and the project too, if they are new. It can be repeated."""
    await database.rows(
        """
        WITH organisation AS (
            INSERT INTO organisations (id, name) VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id
        ), project AS (
            INSERT INTO projects (id, organisation_id, name) SELECT $3, id, $4 FROM organisation
            ON CONFLICT (organisation_id, name) DO UPDATE SET name = excluded.name
            RETURNING organisation_id, id
        )
        INSERT INTO api_keys (id, organisation_id, project_id, digest, role)
        SELECT $5, organisation_id, id, $6, $7 FROM project ON CONFLICT (digest) DO NOTHING
        """,
        *(ids.new("org"), organisation, ids.new("prj"), project, ids.new("key"), _digest(key)),
        ROLE_OPERATOR,
    )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
