from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from skerry import errors
from skerry_services.controller.mounts import Mounts
from skerry_store.volumes import NOT_FLUSHED


@pytest.mark.parametrize(
    ("reason", "failures", "flushes", "is_told"),
    [
        ("FLUSH_TIMED_OUT", 3, 4, False),
        ("FLUSH_TIMED_OUT", 9, 4, True),
        ("SANDBOX_NOT_RUNNING", 9, 1, False),
    ],
)
async def test_a_live_guest_that_never_flushes_is_recorded(reason, failures, flushes, is_told):
    sent, database = [], SimpleNamespace(rows=AsyncMock())

    async def send(command):
        sent.append(command.WhichOneof("command"))
        if len(sent) <= failures:
            raise errors.SkerryError("no", reason)

    await Mounts(database, None, None)._stop(SimpleNamespace(send=send), "sbx-a")
    assert sent == [*["flush"] * flushes, "pause"]
    assert [call.args[-1] for call in database.rows.call_args_list] == [NOT_FLUSHED] * is_told
