"""A copy of the database, and of every object that it refers to, made while all goes on running.

The stores are called in threads. Their async methods answer from a thread that Python does not wait
for, which aborts the process if that exits just afterwards.
"""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

from obstore.store import LocalStore, ObjectStore

from skerry.errors import DataLossError, FailedPreconditionError, printable
from skerry_common import files, formats
from skerry_common.settings import Settings, load
from skerry_common.tasks import all_settled
from skerry_services.controller import objects
from skerry_store import migrate
from skerry_store.database import connect
from skerry_store.snapshots import BACKUP_LOCK

_DUMP, _OBJECTS, _STAMP = "database.dump", "objects", "backup.json"
_COPIES_AT_ONCE = 8


async def make(folder: Path) -> int:
    """Returns how many objects were copied. An earlier backup there stays whole until this is."""
    settings = load()
    url, partial = _database_url(settings), folder / f".{_DUMP}.partial"
    _check_versions(folder)
    if folder.exists() and not (folder / _OBJECTS).exists() and any(folder.iterdir()):
        raise FailedPreconditionError(f"{folder} holds files that are no backup; give a new folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy = LocalStore(folder / _OBJECTS, mkdir=True)
    connection = await connect(url, patience_seconds=3)
    try:
        await connection.execute("SELECT pg_advisory_lock($1)", BACKUP_LOCK)
        # A newer Skerry may keep objects that this one would pass over.
        migrate.schema().check(schema := await migrate.applied(connection), "the database")
        query = "SELECT DISTINCT organisation_id || '/' || unnest(stems) FROM snapshots"
        needed = {row[0] for row in await connection.fetch(query)}
        # An object is stored before any row refers to it, so the database comes first.
        await _run("pg_dump", url, "--format=custom", f"--file={partial}")
        source = objects.open_store(settings)
        wanted, held = await _paths(source), await _paths(copy)
        if lacking := needed - set(map(objects.stem_of, wanted)):
            raise DataLossError(
                f"the object store lacks what the database names, such as {min(lacking)}; check "
                "object_store_url. Any earlier backup is as it was"
            )
        await _copy(source, copy, wanted - held)
        # With the connection, the lock would have gone, and objects might have.
        await connection.execute("SELECT")
    finally:
        connection.terminate()
    files.write_atomically(folder / _STAMP, formats.BACKUP.dumps({"schema": schema}))
    os.sync()
    partial.replace(folder / _DUMP)
    files.sync(folder)
    await asyncio.to_thread(copy.delete, list(held - wanted))
    return len(wanted - held)


async def restore(folder: Path) -> int:
    """Into an empty database. Returns how many objects were copied."""
    settings = load()
    url = _database_url(settings)
    _check_versions(folder)
    if not all((folder / name).exists() for name in (_DUMP, _OBJECTS, _STAMP)):
        raise FailedPreconditionError(f"{folder} holds no backup; `skerry backup` makes one")
    connection = await connect(url, patience_seconds=3)
    try:
        if await connection.fetchval("SELECT to_regclass('migrations')"):
            raise FailedPreconditionError(
                "the database is in use by Skerry already; set database_url to an empty one"
            )
    finally:
        connection.terminate()
    if settings.objects_folder:
        settings.objects_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    source, target = LocalStore(folder / _OBJECTS), objects.open_store(settings)
    missing = await _paths(source) - await _paths(target)
    await _copy(source, target, missing)
    options = "--single-transaction", "--no-owner", "--no-privileges"
    await _run("pg_restore", url, *options, str(folder / _DUMP))
    return len(missing)


def _check_versions(folder: Path) -> None:
    if (stamp := folder / _STAMP).exists():
        migrate.schema().check(formats.BACKUP.loads(stamp.read_bytes(), stamp)["schema"], stamp)


def _database_url(settings: Settings) -> str:
    if not settings.database_url:
        raise FailedPreconditionError(
            "database_url is not set; a stack with its own PostgreSQL is backed up by copying its "
            "home, as docs/operations.md says"
        )
    return settings.database_url


async def _paths(store: ObjectStore) -> set[str]:
    """An object never changes, so its path says all."""
    with objects.explaining():
        found = await asyncio.to_thread(lambda: store.list().collect())
    return {each["path"] for each in found if objects.is_skerrys(each["path"])}


async def _copy(source: ObjectStore, target: ObjectStore, paths: set[str]) -> None:
    left = iter(paths)

    def copy_one(path: str) -> None:
        target.put(path, source.get(path).bytes(), use_multipart=False)

    async def copy_some() -> None:
        for path in left:
            await asyncio.to_thread(copy_one, path)

    with objects.explaining():
        await all_settled(*(copy_some() for _ in range(_COPIES_AT_ONCE)))


async def _run(program: str, url: str, *arguments: str) -> None:
    """The password goes in the environment, where other accounts cannot read it."""
    if not shutil.which(program):
        raise FailedPreconditionError(f"{program} is not installed; install postgresql-client")
    env = dict(os.environ)
    if password := urlsplit(url).password:
        env["PGPASSWORD"], url = unquote(password), url.replace(f":{password}@", "@", 1)
    process = await asyncio.create_subprocess_exec(
        program, "--no-password", f"--dbname={url}", *arguments, env=env, stderr=subprocess.PIPE
    )
    _, complaint = await process.communicate()
    if process.returncode:
        cause = printable(complaint.decode(errors="replace").strip())
        raise FailedPreconditionError(f"{program} failed: {cause}")
