"""What a node can do in the object store with a ticket."""

import hashlib

import pytest
import zstandard

from skerry.errors import PermissionDeniedError
from skerry.internal.v1.common_pb2 import StoredSnapshot
from skerry_common import ids
from skerry_common.settings import Settings
from skerry_services.controller.objects import Objects

OWN, PARENT, OTHER = (ids.new("snp") for _ in range(3))


@pytest.fixture
async def objects(tmp_path):
    objects = Objects(Settings(object_store_url=str(tmp_path)))
    for id in (PARENT, OTHER):
        async with objects.ticket("org-a", id) as ticket:
            await objects.put(ticket, f"{id}.disk.0", id.encode())
    return objects


@pytest.fixture
async def ticket(objects):
    async with objects.ticket("org-a", OWN, [f"{PARENT}.disk"]) as ticket:
        yield ticket


async def test_it_reads_what_it_builds_on_and_writes_only_its_own(objects, ticket):
    assert await objects.get(ticket, f"{PARENT}.disk.0") == PARENT.encode()
    with pytest.raises(PermissionDeniedError):
        await objects.get(ticket, f"{OTHER}.disk.0")
    for id in (PARENT, OTHER):
        with pytest.raises(PermissionDeniedError):
            await objects.put(ticket, f"{id}.disk.0", b"changed")


async def test_a_snapshot_cannot_claim_anothers_objects(objects, ticket):
    stems = [f"{OWN}.disk", f"{PARENT}.disk", "base-a.disk"]
    assert objects.stems_of(ticket, StoredSnapshot(stems=stems)) == stems
    with pytest.raises(PermissionDeniedError):
        objects.stems_of(ticket, StoredSnapshot(stems=[*stems, f"{OTHER}.disk"]))


async def test_what_is_shared_can_be_repaired_and_not_changed(objects, ticket, tmp_path):
    pack = f"base-a.disk.{hashlib.sha256(b'pages').hexdigest()}"
    await objects.put(ticket, pack, b"pages")
    with pytest.raises(PermissionDeniedError):
        await objects.put(ticket, pack, b"other pages")

    key, first, second = "base-a.manifest.json", *map(zstandard.compress, (b"first", b"second"))
    for content in (first, second):
        await objects.put(ticket, key, content)
        assert await objects.get(ticket, key) == first
    (tmp_path / "org-a" / key).write_bytes(first[:-1])
    await objects.put(ticket, key, second)
    assert await objects.get(ticket, key) == second
