import asyncio
import shutil

import pytest

from skerry.errors import FailedPreconditionError
from skerry_store.database import connect
from skerry_store.migrate import MIGRATIONS, migrate
from tests.support.database import given_database


async def test_migrations_apply_once_in_order_and_all_or_nothing(tmp_path):
    newer = shutil.copytree(MIGRATIONS, tmp_path / "newer")
    (newer / "9001_table.sql").write_text("CREATE TABLE later (n integer);")
    (newer / "9002_row.sql").write_text("INSERT INTO nowhere VALUES (1);")
    with given_database() as url:
        connections = [await connect(url, 10) for _ in range(3)]
        one = connections[0]
        await asyncio.gather(*map(migrate, connections))
        with pytest.raises(FailedPreconditionError, match="nowhere"):
            await migrate(one, newer)
        assert await one.fetchval("SELECT to_regclass('later')") is None

        (newer / "9002_row.sql").write_text("INSERT INTO later VALUES (1);")
        await asyncio.gather(*(migrate(connection, newer) for connection in connections))
        assert await one.fetchval("SELECT count(*) FROM later") == 1
        with pytest.raises(FailedPreconditionError, match="upgrade Skerry"):
            await migrate(one)
        await asyncio.gather(*(connection.close() for connection in connections))
