"""Templates: versions, which never change, and the tags that move between them."""

import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime

import asyncpg

from skerry.errors import AbortedError
from skerry.v1 import template_pb2
from skerry_common import ids
from skerry_store import positions
from skerry_store.database import Database

ID_PREFIX = "tpl"

# A shell line, or a program and its arguments. An empty one is none.
Command = str | list[str]


@dataclass
class Config:
    """What a version has besides its files."""

    source: str = ""
    env: dict[str, str] = field(default_factory=dict)
    user: str = ""
    cwd: str = ""
    start: Command = ""
    ready: Command = ""
    ready_seconds: int = 0
    # For the builds that stand on it.
    shell: list[str] = field(default_factory=lambda: ["/bin/sh", "-c"])
    entrypoint: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Draft:
    project_id: str
    name: str
    snapshot_id: str
    unstarted_snapshot_id: str
    config: Config


@dataclass(frozen=True)
class Template(Draft):
    id: str
    build: str
    create_time: datetime
    tags: list[str]
    vcpus: int
    memory_mib: int
    disk_mib: int

    def to_message(self) -> template_pb2.Template:
        same = ("id", "name", "tags", "vcpus", "memory_mib", "disk_mib", "build", "create_time")
        return template_pb2.Template(
            **{name: getattr(self, name) for name in same},
            **{name: getattr(self.config, name) for name in ("source", "env", "user", "cwd")},
            start=as_line(self.config.start),
            ready=as_line(self.config.ready),
        )


def as_line(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(command)


async def insert(transaction: Database, draft: Draft, build: str) -> str:
    """Returns the id of the version that is just like the draft, if there is one already."""
    values = asdict(draft).values()
    same = await transaction.row(
        """
        SELECT id FROM templates
        WHERE (project_id, name, snapshot_id, unstarted_snapshot_id, config) = ($1, $2, $3, $4, $5)
        FOR KEY SHARE
        """,
        *values,
    )
    if same:
        return str(same["id"])
    id = ids.new(ID_PREFIX)
    try:
        await transaction.rows(
            """
            INSERT INTO templates (project_id, name, snapshot_id, unstarted_snapshot_id, config, id,
                build) VALUES ($1, $2, $3, $4, $5, $6, $7)
            """,
            *(*values, id, build),
        )
    except asyncpg.ForeignKeyViolationError:
        raise AbortedError("what it stands on was deleted meanwhile; build it again") from None
    return id


async def find(database: Database, project_id: str, id_or_name: str, tag: str) -> Template | None:
    """The tag counts only with a name."""
    if ids.has_form(ID_PREFIX, id_or_name):
        found = await _select(database, "t.id = $2", project_id, id_or_name)
    else:
        condition = """t.id = (
            SELECT template_id FROM template_tags WHERE (project_id, name, tag) = ($1, $2, $3))"""
        found = await _select(database, condition, project_id, id_or_name, tag)
    return next(iter(found), None)


async def page(
    database: Database, project_id: str, name: str, after: str, limit: int
) -> list[Template]:
    """Newest first. `after` is the position of the last one seen, which may be deleted by now."""
    condition = f"""$2 IN ('', name) AND ($3 = '' OR {positions.in_sql("t")} < $3 COLLATE "C")
        ORDER BY create_time DESC, t.id COLLATE "C" DESC LIMIT $4"""
    return await _select(database, condition, project_id, name, after, limit)


async def count(database: Database, project_id: str, name: str) -> int:
    query = "SELECT count(*) FROM templates WHERE project_id = $1 AND name = $2"
    return int((await database.rows(query, project_id, name))[0]["count"])


async def tags(database: Database, project_id: str, name: str) -> list[str]:
    query = "SELECT tag FROM template_tags WHERE project_id = $1 AND name = $2 ORDER BY tag"
    return [row["tag"] for row in await database.rows(query, project_id, name)]


async def names(database: Database, project_id: str, limit: int) -> list[str]:
    query = "SELECT DISTINCT name FROM templates WHERE project_id = $1 ORDER BY name LIMIT $2"
    return [row["name"] for row in await database.rows(query, project_id, limit)]


async def mark_tagged(transaction: Database, id: str, tags: Iterable[str]) -> dict[str, bool]:
    """Returns, by the snapshot of each version that it took a tag from, whether that has more."""
    rows = await transaction.rows(
        """
        WITH heir AS (SELECT * FROM templates WHERE id = $1 FOR KEY SHARE), moved AS (
            INSERT INTO template_tags SELECT project_id, name, unnest($2::text[]), id FROM heir
            ON CONFLICT (project_id, name, tag) DO UPDATE SET template_id = excluded.template_id
        )
        SELECT old.snapshot_id, bool_or(tag <> ALL($2)) AS has_more
        FROM heir JOIN template_tags USING (project_id, name)
            JOIN templates old ON old.id = template_id
        WHERE old.snapshot_id <> heir.snapshot_id
        GROUP BY old.snapshot_id HAVING bool_or(tag = ANY($2))
        """,
        *(id, sorted(set(tags))),
    )
    return {row["snapshot_id"]: row["has_more"] for row in rows}


async def mark_never_ready(database: Database, sandbox_id: str) -> None:
    """The sandbox's request id is freed, as for any create that fails."""
    await database.rows("UPDATE sandboxes SET create_request_id = NULL WHERE id = $1", sandbox_id)


async def delete(transaction: Database, project_id: str, id_or_name: str, tag: str) -> bool:
    """With a tag it deletes that alone. False if there was nothing to delete."""
    if tag:
        query = "DELETE FROM template_tags WHERE (project_id, name, tag) = ($1, $2, $3) RETURNING 1"
        return bool(await transaction.rows(query, project_id, id_or_name, tag))
    query = "DELETE FROM templates WHERE project_id = $1 AND $2 IN (id, name) RETURNING 1"
    return bool(await transaction.rows(query, project_id, id_or_name))


async def _select(database: Database, condition: str, *arguments: object) -> list[Template]:
    rows = await database.rows(
        f"""
        SELECT t.*, vcpus, memory_mib, disk_mib,
            array(SELECT tag FROM template_tags WHERE template_id = t.id ORDER BY tag) AS tags
        FROM templates t JOIN snapshots s ON s.id = snapshot_id
        WHERE project_id = $1 AND {condition}
        """,
        *arguments,
    )
    return [Template(config=Config(**row.pop("config")), **row) for row in rows]
