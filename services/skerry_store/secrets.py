"""Secrets. Their values pass through here only as ciphertext."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from datetime import datetime, timedelta
from typing import Any, Self

from skerry.v1 import secret_pb2
from skerry_common import headers
from skerry_store.database import Database
from skerry_store.keys import Caller

ID_PREFIX = "sec"
Scope = secret_pb2.Secret.Scope


@dataclass(frozen=True)
class Place:
    """A name in a scope, which is what tells one secret from another."""

    organisation_id: str
    project_id: str | None
    sandbox_id: str | None
    name: str

    @classmethod
    def of(cls, caller: Caller, scope: int, sandbox_id: str, name: str) -> Self:
        project_id = None if scope == Scope.SCOPE_ORGANISATION else caller.project_id
        return cls(caller.organisation_id, project_id, sandbox_id or None, name)

    @property
    def scope(self) -> "secret_pb2.Secret.Scope.ValueType":
        wider = Scope.SCOPE_PROJECT if self.project_id else Scope.SCOPE_ORGANISATION
        return Scope.SCOPE_SANDBOX if self.sandbox_id else wider

    @property
    def scope_name(self) -> str:
        return Scope.Name(self.scope).removeprefix("SCOPE_").lower()


@dataclass(frozen=True)
class Binding:
    """Where and how a secret is used. One that is unbound has no hosts and no header."""

    hosts: list[str]
    header: str
    env: str
    rate_requests: int
    rate_seconds: int
    sandbox_rate_requests: int
    sandbox_rate_seconds: int


@dataclass(frozen=True)
class Secret:
    id: str
    place: Place
    binding: Binding
    ciphertext: bytes
    version: int
    labels: dict[str, str]
    create_time: datetime
    update_time: datetime

    def to_message(self) -> secret_pb2.Secret:
        binding = self.binding
        return secret_pb2.Secret(
            id=self.id,
            name=self.place.name,
            scope=self.place.scope,
            sandbox=self.place.sandbox_id or "",
            hosts=binding.hosts,
            header=binding.header,
            env=binding.env,
            rate=_rate(binding.rate_requests, binding.rate_seconds),
            sandbox_rate=_rate(binding.sandbox_rate_requests, binding.sandbox_rate_seconds),
            placeholder=headers.placeholder(self.place.name),
            version=self.version,
            unbound=not binding.hosts,
            labels=self.labels,
            create_time=self.create_time,  # type: ignore[arg-type]
            update_time=self.update_time,  # type: ignore[arg-type]
        )


_PLACE = [field.name for field in fields(Place)]
_BINDING = [field.name for field in fields(Binding)]
_IN_SCOPE = """organisation_id = $1 AND coalesce(project_id, '') = coalesce($2, '')
    AND coalesce(sandbox_id, '') = coalesce($3, '')"""
_AT = f"{_IN_SCOPE} AND name = $4"
_OF_A_DELETED_SANDBOX = (
    "EXISTS (SELECT FROM sandboxes s WHERE s.id = sandbox_id AND state = 'deleted')"
)


async def find(database: Database, place: Place) -> Secret | None:
    row = await database.row(f"SELECT * FROM secrets WHERE {_AT}", *astuple(place))
    return _from_row(row) if row else None


async def find_by_id_or_name(database: Database, place: Place) -> Secret | None:
    """The place's name may be the secret's id."""
    condition = f"{_IN_SCOPE} AND $4 IN (id, name) ORDER BY id <> $4"
    row = await database.row(f"SELECT * FROM secrets WHERE {condition}", *astuple(place))
    return _from_row(row) if row else None


async def page(database: Database, caller: Caller, after: str, limit: int) -> list[Secret]:
    rows = await database.rows(
        f"""
        SELECT * FROM secrets
        WHERE organisation_id = $1 AND (project_id = $2 OR project_id IS NULL) AND id > $3
            AND NOT {_OF_A_DELETED_SANDBOX}
        ORDER BY id LIMIT $4
        """,
        *(caller.organisation_id, caller.project_id, after, limit),
    )
    return [_from_row(row) for row in rows]


async def missing(
    database: Database, caller: Caller, sandbox_id: str | None, names: Sequence[str]
) -> list[str]:
    rows = await database.rows(
        """
        SELECT name FROM secrets
        WHERE organisation_id = $1 AND name = ANY($4) AND (project_id = $2 OR project_id IS NULL)
            AND (sandbox_id = $3 OR sandbox_id IS NULL)
        """,
        *(caller.organisation_id, caller.project_id, sandbox_id, names),
    )
    found = {row["name"] for row in rows}
    return [name for name in names if name not in found]


async def granted(
    database: Database, node: str, sandbox_ids: Sequence[str]
) -> dict[str, list[Secret]]:
    """For each of the sandboxes that is alive on that node: its own secrets, and for each name that
    it attached, the one with the narrowest scope. They come in the order of attaching.
    """
    rows = await database.rows(
        """
        SELECT box.id AS holder, narrowest.* FROM sandboxes box, LATERAL (
            SELECT DISTINCT ON (name) * FROM secrets
            WHERE sandbox_id = box.id OR (
                organisation_id = box.organisation_id AND name = ANY(box.secrets)
                AND sandbox_id IS NULL AND (project_id = box.project_id OR project_id IS NULL)
            )
            ORDER BY name, sandbox_id NULLS LAST, project_id NULLS LAST
        ) narrowest
        WHERE box.id = ANY($2) AND node = $1 AND is_resident AND state <> 'deleting'
        ORDER BY array_position(box.secrets, narrowest.name) NULLS FIRST, narrowest.name
        """,
        *(node, sandbox_ids),
    )
    grants: dict[str, list[Secret]] = {}
    for row in rows:
        grants.setdefault(row.pop("holder"), []).append(_from_row(row))
    return grants


async def own(database: Database, sandbox_id: str) -> list[Secret]:
    rows = await database.rows("SELECT * FROM secrets WHERE sandbox_id = $1", sandbox_id)
    return [_from_row(row) for row in rows]


async def put(
    database: Database,
    id: str,
    place: Place,
    binding: Binding,
    sealed: bytes,
    labels: dict[str, str],
) -> Secret:
    changing = [*_BINDING, "ciphertext", "labels"]
    values = (id, *astuple(place), *astuple(binding), sealed, labels)
    row = await database.row(
        f"""
        INSERT INTO secrets (id, {", ".join(_PLACE + changing)})
        VALUES ({", ".join(f"${n}" for n in range(1, len(values) + 1))})
        ON CONFLICT (id) DO UPDATE SET version = secrets.version + 1, update_time = now(),
            {", ".join(f"{column} = excluded.{column}" for column in changing)}
        RETURNING *
        """,
        *values,
    )
    assert row is not None
    return _from_row(row)


async def delete(database: Database, place: Place) -> bool:
    return bool(
        await database.rows(f"DELETE FROM secrets WHERE {_AT} RETURNING id", *astuple(place))
    )


async def lock_all(transaction: Database) -> list[Secret]:
    return [_from_row(row) for row in await transaction.rows("SELECT * FROM secrets FOR UPDATE")]


async def mark_resealed(transaction: Database, id: str, sealed: bytes) -> None:
    await transaction.rows("UPDATE secrets SET ciphertext = $2 WHERE id = $1", id, sealed)


async def count_use(
    transaction: Database, secret_id: str, sandbox_id: str, requests: int, seconds: int
) -> float:
    """Returns 0, or if that was one too many, the seconds until the period ends."""
    row = await transaction.row(
        """
        INSERT INTO secret_uses AS uses VALUES ($1, $2, now() + make_interval(secs => $3), 1)
        ON CONFLICT (secret_id, sandbox_id) DO UPDATE SET
            used = CASE WHEN uses.period_end > now() THEN uses.used + 1 ELSE 1 END,
            period_end = CASE WHEN uses.period_end > now()
                THEN least(uses.period_end, excluded.period_end) ELSE excluded.period_end END
        RETURNING used, period_end - now() AS remaining
        """,
        *(secret_id, sandbox_id, seconds),
    )
    assert row is not None
    return float(row["remaining"].total_seconds()) if row["used"] > requests else 0


async def expire(database: Database) -> None:
    await database.rows(f"DELETE FROM secrets WHERE {_OF_A_DELETED_SANDBOX}")
    await database.rows("DELETE FROM secret_uses WHERE period_end < now()")


def _rate(requests: int, seconds: int) -> secret_pb2.Rate | None:
    period: Any = timedelta(seconds=seconds)
    return secret_pb2.Rate(requests=requests, period=period) if requests else None


def _from_row(row: dict[str, Any]) -> Secret:
    place = Place(*(row.pop(column) for column in _PLACE))
    return Secret(place=place, binding=Binding(*(row.pop(column) for column in _BINDING)), **row)
