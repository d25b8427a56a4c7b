"""Snapshots to and from the object store. Only what the other side lacks is moved."""

import asyncio
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from skerry.errors import DataLossError, quoted
from skerry.internal.v1.common_pb2 import StoredSnapshot
from skerry_common import btrfs, files, ids
from skerry_common.layout import FROZEN, LIVE_FILES, MEMORY, SNAPSHOT_PREFIX, file_in
from skerry_common.tasks import KeyedLock
from skerry_services.volume import pages
from skerry_services.volume.manifests import File, Layer, Manifest, layers_to_merge, manifest_stem
from skerry_services.volume.objects import Objects
from skerry_services.volume.pages import Run
from skerry_services.volume.pool import Lineage, Pool, file_names
from skerry_services.volume.stock import Stock, keep

# The last part of a manifest's key, by which it is found with no digest.
_MANIFEST = "json"
# Each holds a few packs in memory.
_MAX_AT_ONCE = 4
_MAX_NEEDLESS_PAGES = 2048

# For each pack: its digest, and the runs that it holds.
Index = list[tuple[str, list[Run]]]


class Transfer:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._turn = KeyedLock()
        self._layer_turn = KeyedLock()
        self._slots = asyncio.Semaphore(_MAX_AT_ONCE)

    async def store(
        self, objects: Objects, snapshot_id: str, parents: Sequence[str]
    ) -> StoredSnapshot:
        """`parents` are stored already, and are kept for as long as this takes."""
        layout = self._pool.layout
        known = [folder for id in parents if (folder := layout.snapshot(id)).exists()]
        async with self._slots:
            return await self._upload(objects, layout.snapshot(snapshot_id), known)

    async def fetch(self, objects: Objects, stored: StoredSnapshot) -> None:
        id, target = stored.snapshot_id, self._pool.layout.snapshot(stored.snapshot_id)
        # A rollback fetches first, and must learn of this while it still has its VM.
        self._pool.check_room()
        async with self._turn(id):
            if target.exists():
                return
            stem = manifest_stem(id)
            manifest = Manifest.parse(await objects.get(stem, stored.sha256, _MANIFEST), stem)
            # Siblings that come together take turns, so that what they share is fetched once.
            first_lacked = (await self._stock()).first_lacked(manifest)
            async with self._layer_turn(first_lacked or id), self._slots:
                stock = await self._stock()
                with self._pool.scratch() as folder:
                    folder.mkdir(mode=0o700)
                    btrfs.create_subvolume(folder / FROZEN)
                    stock.pass_on(manifest, folder)
                    for name, file in manifest.files.items():
                        await self._download(objects, id, _checked(name), file, folder, stock)
                    await asyncio.to_thread(self._pool.publish, folder, target, id)

    async def _stock(self) -> Stock:
        pool = self._pool
        return await asyncio.to_thread(lambda: Stock(pool.by_instance(), pool.kept_layers()))

    async def _upload(self, objects: Objects, folder: Path, parents: list[Path]) -> StoredSnapshot:
        instance = Lineage.of(folder).instance
        ancestors = [*parents, *self._pool.shared_ancestors(folder)]
        manifests: dict[Path, Manifest | None] = {}
        stored, inherited, added_bytes = {}, set[str](), 0
        for name in file_names(folder):
            path, parent, below = file_in(folder, name), _parent_for(folder, name, ancestors), []
            if parent and parent not in manifests:
                manifests[parent] = await self._manifest_of(objects, parent)
            if parent and (manifest := manifests[parent]):
                below = manifest.files[name].layers
                theirs = Lineage.of(parent).instance
                inherited.update(
                    manifest.stems(theirs) if _is_shared(theirs) else manifest.inherited
                )
            else:
                parent = None
            ranges = await asyncio.to_thread(_changes, path, parent and file_in(parent, name))
            if ranges:
                kept = len(below) - layers_to_merge(below, pages.count(ranges))
                for layer in below[kept:]:
                    runs = (run for _, each in await _read_index(objects, layer) for run in each)
                    ranges = pages.join([*ranges, *((r.first, r.first + r.length) for r in runs)])
                layer, size = await _write_layer(objects, instance, path, ranges)
                below, added_bytes = [*below[:kept], layer], added_bytes + size
            stored[name] = File(path.stat().st_size, below)
        manifest = Manifest(stored, sorted(inherited))
        if not _is_shared(instance):
            Stock.of(parents).pass_on(manifest, folder)
        # It goes last: a manifest that exists has all of its objects.
        sha256, size = await objects.put(manifest_stem(instance), manifest.serialize(), _MANIFEST)
        return StoredSnapshot(
            snapshot_id=instance,
            sha256=sha256,
            stems=sorted(manifest.stems(instance)),
            added_bytes=added_bytes + size,
        )

    async def _manifest_of(self, objects: Objects, folder: Path) -> Manifest | None:
        """A template or base snapshot is stored when the organisation first stands on it."""
        instance = Lineage.of(folder).instance
        key = f"{manifest_stem(instance)}.{_MANIFEST}"
        async with self._turn(instance):
            content = None
            # The node has all of the data, so a new snapshot can do without a damaged one.
            with suppress(DataLossError):
                content = await objects.find(key)
            if content is None and _is_shared(instance):
                await self._upload(objects, folder, [])
                content = await objects.find(key)
        return None if content is None else Manifest.parse(content, key)

    async def _download(
        self, objects: Objects, id: str, name: str, file: File, folder: Path, stock: Stock
    ) -> None:
        path, done = file_in(folder, name), 0
        for count, source in stock.sources(name, file):
            # It may be garbage, and be deleted at this very moment.
            with suppress(FileNotFoundError):
                is_whole = count == len(file.layers) and source.stat().st_size == file.size
                if is_whole and name not in LIVE_FILES:
                    return path.hardlink_to(source)
                await asyncio.to_thread(files.reflink, source, path)
                done = count
                break
        is_blank = not done
        path.touch()
        for layer, state in list(zip(file.layers, file.states(), strict=True))[done:]:
            for sha256, runs in await _read_index(objects, layer):
                self._pool.check_room()
                content = await objects.get(layer.stem, sha256)
                await asyncio.to_thread(pages.unpack, path, runs, content, is_blank=is_blank)
            is_blank = False
            if layer.instance != id and name in LIVE_FILES:
                await asyncio.to_thread(keep, path, folder, state)
        os.truncate(path, file.size)
        if file.layers and name not in LIVE_FILES:
            keep(path, folder, file.states()[-1])
        return None


def _changes(path: Path, parent: Path | None) -> pages.Ranges:
    """On the way, it frees what a new snapshot's memory holds a second time.

    Where the kernel caches files in large folios, one byte that QEMU writes through its mapping
    has up to 2 MiB written back.
    """
    ranges, needless_pages = pages.changed(path, parent)
    is_new = ids.has_form(SNAPSHOT_PREFIX, path.parent.parent.name)
    if parent and is_new and path.name == MEMORY and needless_pages > _MAX_NEEDLESS_PAGES:
        pages.rebuild(path, parent, ranges)
    return ranges


def _parent_for(folder: Path, name: str, ancestors: list[Path]) -> Path | None:
    """Any choice gives a true copy. The nearest gives the smallest."""
    path = file_in(folder, name)
    for ancestor in ancestors:
        if (theirs := file_in(ancestor, name)).exists():
            ours_bytes, theirs_bytes = path.stat().st_size, theirs.stat().st_size
            fits = theirs_bytes == ours_bytes if name == MEMORY else theirs_bytes <= ours_bytes
            if fits if name in LIVE_FILES else path.samefile(theirs):
                return ancestor
    return None


async def _write_layer(
    objects: Objects, instance: str, path: Path, ranges: pages.Ranges
) -> tuple[Layer, int]:
    """Returns it with the bytes that it takes."""
    stem, packs = f"{instance}.{path.name}", pages.pack(path, ranges)
    index: Index = []
    total_bytes = 0
    while pack := await asyncio.to_thread(lambda: next(packs, None)):
        try:
            sha256, size = await objects.put(stem, pack[1])
        except BaseException:
            # No thread is in it now, and its open file would keep btrfs from freeing the snapshot.
            packs.close()
            raise
        index.append((sha256, pack[0]))
        total_bytes += size
    sha256, size = await objects.put(stem, json.dumps(index).encode())
    count = pages.count(ranges)
    return Layer(stem, sha256, count, _is_shared(instance)), total_bytes + size


async def _read_index(objects: Objects, layer: Layer) -> Index:
    index = json.loads(await objects.get(layer.stem, layer.index_sha256))
    return [(sha256, [Run(*run) for run in runs]) for sha256, runs in index]


def _is_shared(instance: str) -> bool:
    return not ids.has_form(SNAPSHOT_PREFIX, instance)


def _checked(name: str) -> str:
    """Another node wrote the manifest, and this name becomes part of a path."""
    if not re.fullmatch(r"[a-z0-9]+(\.json)?", name):
        raise DataLossError(f"a snapshot has a file named {quoted(name)}", "CORRUPT_OBJECT")
    return name
