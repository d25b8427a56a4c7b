"""A build's decisions and its upkeep, with no sandbox and no database."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from skerry.errors import UnavailableError
from skerry.v1.template_pb2 import CreateBuildRequest
from skerry_services.api.builds import images, upkeep
from skerry_services.api.builds.order import to_order
from skerry_services.api.builds.stage import Stage


@pytest.mark.parametrize(
    ("lines", "start"),
    [
        ('ENTRYPOINT ["init"]\nCMD ["serve", ""]', ["init", "serve", ""]),
        ('ENTRYPOINT ["init"]\nCMD ["serve"]\nENTRYPOINT [""]', ["serve"]),
        ('ENTRYPOINT [""]', ""),
        ('CMD [""]', ""),
    ],
)
async def test_a_blank_entry_point_is_none(lines, start):
    order = to_order(CreateBuildRequest(name="a", dockerfile=f"FROM base\n{lines}"), {})
    assert (await Stage(AsyncMock(log=Mock()), order).build()).config.start == start


def test_an_images_blank_entry_point_is_none():
    assert images.settings_of(b'{"config": {"Entrypoint": [""]}}')["entrypoint"] == []


async def test_a_build_that_cannot_be_cleared_away_holds_up_nothing_else(monkeypatch):
    cleared, has_expired = [], asyncio.Event()

    async def clear_away(parts, id, sandbox_id):
        if id == "stuck":
            raise UnavailableError("its node is away")
        cleared.append(id)

    silent = AsyncMock(return_value=[("stuck", "one"), ("next", "another")])
    monkeypatch.setattr(upkeep, "builds", AsyncMock(silent=silent))
    monkeypatch.setattr(upkeep, "clear_away", clear_away)
    monkeypatch.setattr(upkeep, "expire", AsyncMock(side_effect=lambda _: has_expired.set()))
    task = asyncio.create_task(upkeep.keep_up(SimpleNamespace(database=None)))
    try:
        await asyncio.wait_for(has_expired.wait(), 30)
    finally:
        task.cancel()
    assert cleared == ["next"]
