"""What a node fetches, keeps and evicts: volume services, btrfs pools and a store, with no VM."""

import asyncio
import os
import subprocess
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest

from skerry.internal.v1 import objects_pb2_grpc, volume_pb2_grpc
from skerry.internal.v1 import volume_pb2 as pb
from skerry.internal.v1.common_pb2 import DISK_PRESSURE_LOW
from skerry_common import btrfs, files, ids, linux
from skerry_common.calling import MAX_MESSAGE_BYTES, dial
from skerry_common.interceptor import Interceptor
from skerry_common.layout import DISK, FROZEN, MEMORY, Layout, file_in
from skerry_common.settings import Settings
from skerry_services.controller.objects import Objects, instance_of
from skerry_services.controller.servicer import ObjectServicer
from skerry_services.vm.load import Load
from skerry_services.volume import mounting
from skerry_services.volume.eviction import GRACE_SECONDS
from skerry_services.volume.pool import Pool
from skerry_services.volume.servicer import VolumeServicer
from tests.support.waiting import eventually

MIB = 1 << 20
ORGANISATION = "org-a"
BASE = "base-a"


class CountedStore(Objects):
    def __init__(self, folder):
        super().__init__(Settings(object_store_url=str(folder)))
        self.reads, self.stems = [], {}

    async def get(self, ticket, key):
        content = await super().get(ticket, key)
        self.reads.append((key, len(content)))
        return content

    def take_reads(self):
        """The whole MiB that were read, and whose objects they were. None was read twice."""
        reads, self.reads = self.reads, []
        assert len(set(reads)) == len(reads)
        return sum(size for _, size in reads) // MIB, {instance_of(key) for key, _ in reads}


@asynccontextmanager
async def served(add, servicer):
    options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
    server = grpc.aio.server(interceptors=[Interceptor(None, returns_spans=True)], options=options)
    add(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with dial(f"127.0.0.1:{port}") as channel:
            yield channel
    finally:
        await server.stop(0)


class Node:
    """It writes to a machine's files, and saves them, as a VM and the data plane would."""

    def __init__(self, pool, servicer, channel, store):
        self.pool, self.layout, self.eviction = pool, pool.layout, servicer.eviction
        self.volume, self._store = volume_pb2_grpc.VolumeServiceStub(channel), store

    def make_base(self):
        folder = self.layout.saved("bld-a")
        folder.mkdir()
        btrfs.create_subvolume(folder / FROZEN)
        for name in (DISK, MEMORY, "kernel"):
            file_in(folder, name).write_bytes(os.urandom(8 * MIB))
        self.pool.publish(folder, self.layout.snapshot(BASE), ids.new("base"))

    async def start(self, source):
        machine = SimpleNamespace(id=ids.new("sbx"), source=source, parents=[])
        machine.parents += [source] if source != BASE else []
        request = pb.CloneDiskRequest(machine_id=machine.id, snapshot_id=source, disk_mib=12)
        await self.volume.CloneDisk(request)
        return machine

    async def delete(self, machine):
        await self.volume.DeleteDisk(pb.DeleteDiskRequest(machine_id=machine.id))

    async def capture(self, machine, **changed_mib):
        live, saved, id = (
            self.layout.live(machine.id),
            self.layout.saved(machine.id),
            ids.new("snp"),
        )
        for name, size_mib in changed_mib.items():
            with (live / name).open("r+b") as file:
                file.write(os.urandom(size_mib * MIB))
        saved.mkdir()
        (saved / "kernel").hardlink_to(self.layout.snapshot(machine.source) / "kernel")
        btrfs.snapshot(live, saved / FROZEN)
        commit = pb.CommitSnapshotRequest(machine_id=machine.id, snapshot_id=id)
        await self.volume.CommitSnapshot(commit)
        stems = [stem for parent in machine.parents for stem in self._store.stems[parent]]
        async with self._store.ticket(ORGANISATION, id, stems) as ticket:
            request = pb.StoreSnapshotRequest(
                snapshot_id=id, ticket=ticket, parents=machine.parents
            )
            stored = await self.volume.StoreSnapshot(request)
            self._store.stems[id] = self._store.stems_of(ticket, stored)
        machine.source, machine.parents, self._store.reads = id, [id], []
        return stored

    async def fetch(self, stored):
        async with self._store.ticket(ORGANISATION, stems=stored.stems) as ticket:
            await self.volume.FetchSnapshot(pb.FetchSnapshotRequest(snapshot=stored, ticket=ticket))

    async def forget(self, stored):
        await self.volume.DeleteSnapshot(pb.DeleteSnapshotRequest(snapshot_id=stored.snapshot_id))

    def content(self, stored):
        folder = self.layout.snapshot(stored.snapshot_id)
        paths = [file_in(folder, name) for name in (DISK, MEMORY, "kernel")]
        return [(path.stat().st_size, hash(path.read_bytes())) for path in paths]


@pytest.fixture
def store(tmp_path):
    (tmp_path / "objects").mkdir()
    return CountedStore(tmp_path / "objects")


@pytest.fixture
async def nodes(tmp_path, store):
    async with AsyncExitStack() as held:
        add = objects_pb2_grpc.add_ObjectServiceServicer_to_server
        channel = await held.enter_async_context(served(add, ObjectServicer(store)))
        objects, made = objects_pb2_grpc.ObjectServiceStub(channel), []
        for name in ("first", "second"):
            layout = Layout(tmp_path / name)
            mounting.mount(layout, size_gib=2)
            held.callback(mounting.unmount, layout)
            pool = Pool(layout, tmp_path)
            servicer = VolumeServicer(layout, pool, objects)
            serving = served(volume_pb2_grpc.add_VolumeServiceServicer_to_server, servicer)
            made.append(Node(pool, servicer, await held.enter_async_context(serving), store))
        made[0].make_base()
        yield made


async def test_a_fetch_takes_only_the_layers_that_the_node_lacks(nodes, store):
    maker, taker = nodes

    async def fetched(node, stored, original=maker):
        await node.fetch(stored)
        assert node.content(stored) == original.content(stored)
        return store.take_reads()

    one, other = await maker.start(BASE), await maker.start(BASE)
    first = await maker.capture(one, disk=2, memory=1)
    second = await maker.capture(one, disk=1)
    third = await maker.capture(one, memory=2)
    sibling = await maker.capture(other, disk=1, memory=1)

    assert (await fetched(taker, second))[0] == 24 + 3 + 1
    assert await fetched(taker, second) == (0, set())
    # Its memory's last layer is of a snapshot that the node never had.
    assert await fetched(taker, third) == (2, {third.snapshot_id})
    assert await fetched(taker, first) == (0, {first.snapshot_id})
    assert await fetched(taker, sibling) == (2, {sibling.snapshot_id})

    # The layers stay for as long as any snapshot stands on them, even one that was made here.
    moved = await taker.capture(await taker.start(third.snapshot_id), disk=1)
    for stored in (first, second, third, sibling):
        await taker.forget(stored)
    assert await fetched(taker, sibling) == (2, {sibling.snapshot_id})
    assert await fetched(maker, moved, original=taker) == (1, {moved.snapshot_id})


async def test_siblings_that_come_together_fetch_their_template_once(nodes, store):
    maker, taker = nodes
    siblings = [await maker.capture(await maker.start(BASE), disk=1) for _ in range(4)]
    await asyncio.gather(*map(taker.fetch, siblings))
    assert store.take_reads()[0] == 24 + 4
    assert list(map(taker.content, siblings)) == list(map(maker.content, siblings))


async def test_a_low_disk_evicts_the_least_recently_used_that_nothing_stands_on(nodes, store):
    node, reports = nodes[0], []
    running = await node.start(BASE)
    origin = await node.capture(running, disk=1)
    await node.delete(running)
    running = await node.start(origin.snapshot_id)
    with_memory = await node.capture(running, memory=1)
    idle = []
    for _ in range(3):
        machine = await node.start(BASE)
        with node.layout.disk(machine.id).open("r+b") as disk:
            # It takes room in the pool, and none in the store.
            os.posix_fallocate(disk.fileno(), 12 * MIB, 200 * MIB)
        idle.append(await node.capture(machine, disk=1))
        await node.delete(machine)
    reused, stalest, stale = idle
    content = node.content(stalest)

    def grow_old(*snapshots):
        for age, stored in enumerate(reversed(snapshots), start=2 * GRACE_SECONDS):
            os.utime(node.layout.snapshot(stored.snapshot_id), (time.time() - age,) * 2)

    def commit():
        subprocess.run(["btrfs", "filesystem", "sync", node.layout.pool], check=True)

    def leave_free(free_mib):
        with (node.layout.pool / ids.new("filler")).open("wb") as file:
            commit()
            os.posix_fallocate(file.fileno(), 0, (node.pool.free_mib - free_mib) * MIB)
        commit()

    def held():
        return set(node.pool.users_snapshots())

    load = Load(await node.volume.GetPool(pb.GetPoolRequest()), on_lost=lambda ids: None)
    everything = set(load.report_to(lambda news: reports.append(news.load)).snapshots_gained)
    watching = asyncio.create_task(load.watch(node))
    try:
        grow_old(origin, with_memory, *idle)
        await node.fetch(reused)
        await node.eviction.make_room()
        assert held() == everything

        leave_free(node.pool.low_mib - 50)
        await asyncio.to_thread(
            eventually, lambda: reports and reports[-1].disk_pressure == DISK_PRESSURE_LOW
        )
        os.utime(node.layout.snapshot(reused.snapshot_id), (time.time() - GRACE_SECONDS - 1,) * 2)
        await node.eviction.make_room()
        assert everything - held() == {stalest.snapshot_id, stale.snapshot_id}
        await asyncio.to_thread(eventually, lambda: not reports[-1].disk_pressure)
        assert {id for each in reports for id in each.snapshots_lost} == everything - held()

        # However low it is, what is in use or was a moment ago stays.
        await node.fetch(reused)
        leave_free(node.pool.low_mib - 50)
        await node.eviction.make_room()
        assert held() == {each.snapshot_id for each in (origin, with_memory, reused)}
        await node.delete(running)
        grow_old(reused)
        await node.eviction.make_room()
        assert held() == set()
        await node.fetch(stalest)
        assert node.content(stalest) == content
    finally:
        watching.cancel()


def test_what_is_evicted_from_a_sparse_pool_is_free_at_once_on_the_disk_under_it(tmp_path):
    layout = Layout(tmp_path)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2100M", "home", tmp_path], check=True)
    with ExitStack() as held:
        held.callback(linux.unmount, tmp_path)
        mounting.mount(layout, size_gib=4)
        held.callback(mounting.unmount, layout)
        pool = Pool(layout, tmp_path)
        with pool.scratch() as folder:
            btrfs.create_subvolume(folder)
            (folder / DISK).write_bytes(os.urandom(64 * MIB))
            files.sync(folder / DISK)
            before_mib = pool.free_mib
            pool.remove_now(folder)
        assert pool.free_mib - before_mib >= 60
