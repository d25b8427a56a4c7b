"""Organisations. To a key, one that it cannot see does not exist."""

from skerry.errors import FailedPreconditionError, NotFoundError, quoted
from skerry.v1.organisation_pb2 import Organisation
from skerry_common import ids
from skerry_common.validation import NAME
from skerry_store.database import Database
from skerry_store.keys import Bearer

ID_PREFIX = "org"
# Stands for the caller's own organisation, project or key.
CURRENT = "current"


async def insert(transaction: Database, name: str) -> bool:
    """False if the name is taken."""
    query = (
        "INSERT INTO organisations (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING 1"
    )
    return bool(await transaction.rows(query, ids.new(ID_PREFIX), name))


async def find(database: Database, seer: Bearer, reference: str) -> Organisation:
    id_or_name = seer.organisation_id if reference in ("", CURRENT) else reference
    if NAME.fullmatch(id_or_name):
        for organisation in await _select(database, seer, "$2 IN (id, name)", id_or_name):
            return organisation
    raise NotFoundError(
        f"organisation {quoted(reference)} does not exist; `skerry org ls` lists the ones that do",
        "ORGANISATION_NOT_FOUND",
    )


async def page(database: Database, seer: Bearer, after: str, limit: int) -> list[Organisation]:
    return await _select(database, seer, "name > $2 ORDER BY name LIMIT $3", after, limit)


async def mark_deleted(transaction: Database, organisation: Organisation) -> None:
    """Its secrets go too, as with no project there is no key that could delete them."""
    query = "SELECT name FROM projects WHERE organisation_id = $1 AND delete_time IS NULL LIMIT 1"
    if project := await transaction.row(query, organisation.id):
        raise FailedPreconditionError(
            f"organisation {organisation.name} still has the project {project['name']}; delete its "
            "projects first",
            "NOT_EMPTY",
        )
    for query in (
        "DELETE FROM secrets WHERE organisation_id = $1",
        "UPDATE organisations SET delete_time = now() WHERE id = $1",
    ):
        await transaction.rows(query, organisation.id)


async def _select(
    database: Database, seer: Bearer, condition: str, *arguments: object
) -> list[Organisation]:
    rows = await database.rows(
        "SELECT id, name, create_time FROM organisations"
        f" WHERE delete_time IS NULL AND id = coalesce($1, id) AND {condition}",
        *(seer.sight[0], *arguments),
    )
    return [Organisation(**row) for row in rows]
