"""The audit log."""

from collections.abc import Sequence
from datetime import UTC
from typing import Any

from skerry.v1.audit_pb2 import AuditFilter, AuditRecord
from skerry_store.database import Database

_FIELDS = {
    "time": "timestamptz",
    **dict.fromkeys(("kind", "count", "port"), "integer"),
    **dict.fromkeys(("sandbox", "protocol", "host", "method", "path"), "text"),
    **dict.fromkeys(("rule", "secret", "detail", "key", "outcome"), "text"),
}
_COLUMNS = ", ".join(_FIELDS)
_GIVEN = (
    f"unnest({', '.join(f'${n}::{kind}[]' for n, kind in enumerate(_FIELDS.values(), start=1))})"
    f" WITH ORDINALITY AS given ({_COLUMNS}, position)"
)
_NEXT = len(_FIELDS) + 1
_LOCK = 0x536B_6572_7279_03
_MAX_TEXT_LENGTH = 1024
_EXPIRY_BATCH = 10_000


async def append_change(
    transaction: Database, organisation_id: str, project_id: str | None, record: AuditRecord
) -> None:
    """Records what the control side is doing now. It is to be the transaction's last step."""
    record.time.GetCurrentTime()
    record.count = 1
    source = f"${_NEXT}, ${_NEXT + 1}, {_COLUMNS} FROM {_GIVEN}"
    await _insert(transaction, source, [record], organisation_id, project_id)


async def append_from_node(
    transaction: Database, node: str, records: Sequence[AuditRecord]
) -> None:
    """Records about a sandbox that was never on that node are dropped."""
    source = f"""organisation_id, project_id, {_COLUMNS}
        FROM {_GIVEN} JOIN sandboxes ON id = sandbox AND node = ${_NEXT} ORDER BY position"""
    await _insert(transaction, source, records, node)


async def newest(
    database: Database, project_id: str, wanted: AuditFilter, before: int | None, limit: int
) -> list[AuditRecord]:
    return await _select(
        database, project_id, wanted, "< $2 ORDER BY sequence DESC", before or 2**62, limit
    )


async def following(
    database: Database, project_id: str, wanted: AuditFilter, after: int, limit: int
) -> tuple[list[AuditRecord], int]:
    """Returns the records, and the sequence after which to look next."""
    last = await database.row("SELECT coalesce(max(sequence), 0) AS sequence FROM audit_records")
    assert last is not None
    records = await _select(database, project_id, wanted, "> $2 ORDER BY sequence", after, limit)
    seen = records[-1].sequence if records else after
    return records, seen if len(records) == limit else max(seen, last["sequence"])


async def expire(database: Database, days: int) -> None:
    query = """
        DELETE FROM audit_records WHERE sequence IN (
            SELECT sequence FROM audit_records
            WHERE store_time < now() - make_interval(days => $1) LIMIT $2
        ) RETURNING 1
    """
    while len(await database.rows(query, days, _EXPIRY_BATCH)) == _EXPIRY_BATCH:
        pass


async def trim(database: Database, sandbox_id: str, kind: int, kept: int) -> None:
    """By kind, so that a guest's flood of refusals cannot push out its uses of a secret."""
    await database.rows(
        """
        DELETE FROM audit_records WHERE sandbox = $1 AND kind = $2 AND sequence <= (
            SELECT sequence FROM audit_records WHERE sandbox = $1 AND kind = $2
            ORDER BY sequence DESC OFFSET $3 LIMIT 1
        )
        """,
        *(sandbox_id, kind, kept),
    )


async def take_turn(transaction: Database) -> None:
    """Writers take turns, so sequences commit in order and a follower skips none."""
    await transaction.rows("SELECT pg_advisory_xact_lock($1)", _LOCK)


def escape(text: str) -> str:
    """As printable ASCII, which can forge no line and drive no terminal."""
    text = text[:_MAX_TEXT_LENGTH]
    return text if text.isascii() and text.isprintable() else text.encode("unicode_escape").decode()


async def _insert(
    transaction: Database, source: str, records: Sequence[AuditRecord], *arguments: object
) -> None:
    await take_turn(transaction)
    columns = [[_cell(record, name) for record in records] for name in _FIELDS]
    await transaction.rows(
        f"INSERT INTO audit_records (organisation_id, project_id, {_COLUMNS}) SELECT {source}",
        *columns,
        *arguments,
    )


def _cell(record: AuditRecord, name: str) -> object:
    value = getattr(record, name)
    if name == "time":
        return value.ToDatetime(UTC)
    return escape(value) if isinstance(value, str) else value


async def _select(
    database: Database, project_id: str, wanted: AuditFilter, order: str, start: int, limit: int
) -> list[AuditRecord]:
    arguments: list[object] = [project_id, start, limit]
    condition = """organisation_id = (SELECT organisation_id FROM projects WHERE id = $1)
        AND (project_id = $1 OR project_id IS NULL)"""
    # Each filter is left out when unused, so that every form of the query gets its own plan.
    for term, value in (
        ("sandbox = {}", wanted.sandbox),
        ("kind = ANY({}::integer[])", list(wanted.kinds)),
        ("host = {}", escape(wanted.host)),
        ("secret = {}", escape(wanted.secret)),
        ("key = {}", escape(wanted.key)),
        ("time >= {}", wanted.HasField("start_time") and wanted.start_time.ToDatetime(UTC)),
    ):
        if value:
            arguments.append(value)
            condition += " AND " + term.format(f"${len(arguments)}")
    rows: list[dict[str, Any]] = await database.rows(
        f"SELECT sequence, {_COLUMNS} FROM audit_records WHERE {condition} AND sequence {order}"
        " LIMIT $3",
        *arguments,
    )
    return [AuditRecord(**row) for row in rows]
