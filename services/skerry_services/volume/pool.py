"""The files in the pool. Each appears whole or not at all, so every operation can be repeated."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from skerry.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from skerry.internal.v1 import volume_pb2
from skerry.internal.v1.common_pb2 import (
    DISK_PRESSURE_FULL,
    DISK_PRESSURE_LOW,
    DISK_PRESSURE_UNSPECIFIED,
)
from skerry_common import btrfs, files, formats, ids, tools
from skerry_common.layout import DISK, FROZEN, LIVE_FILES, MEMORY, SNAPSHOT_PREFIX, Layout, file_in
from skerry_services.volume import uses

# What is kept for the machines that already run.
_RESERVE_MIB = 512
# A pool is low with less than a tenth of it free, within these bounds.
_LOW_MIB = (1 << 10, 32 << 10)
# Past this, reflinks would take longer than the commit that a subvolume's snapshot needs.
_MAX_REFLINKED_EXTENTS = 5000
_LINEAGE = "lineage.json"
# In a snapshot's folder: its files as they were after each layer of others' that it was built on.
KEPT_LAYERS = "kept-layers"
# In a subvolume: the folder that the machine was cloned from.
_ORIGIN = "origin"


@dataclass(frozen=True)
class Lineage:
    # Names this very content in the object store. A folder's own name may be used again for
    # another build of the same recipe.
    instance: str
    is_fragmented: bool

    @classmethod
    def of(cls, folder: Path) -> Self:
        path = folder / _LINEAGE
        return cls(**formats.SNAPSHOT_LINEAGE.loads(path.read_bytes(), path))

    def write(self, folder: Path) -> None:
        (folder / _LINEAGE).write_bytes(formats.SNAPSHOT_LINEAGE.dumps(asdict(self)))


def file_names(folder: Path) -> list[str]:
    """Of what a snapshot or an image holds."""
    beside = {path.name for path in folder.iterdir()} - {FROZEN, _LINEAGE, KEPT_LAYERS}
    return sorted(beside | {name for name in LIVE_FILES if file_in(folder, name).exists()})


class Pool:
    def __init__(self, layout: Layout, cache: Path) -> None:
        self.layout = layout
        self._cache = cache
        self._scratch = layout.pool / "scratch"
        files.remove_tree(self._scratch)
        for name in ("images", "disks", "saved", "snapshots", "scratch"):
            (layout.pool / name).mkdir(mode=0o700, exist_ok=True)

    @property
    def size_mib(self) -> int:
        return shutil.disk_usage(self.layout.pool).total >> 20

    @property
    def free_mib(self) -> int:
        """The pool may be a sparse file, which can promise more than the disk under it has."""
        return min(shutil.disk_usage(at).free for at in (self.layout.pool, self.layout.home)) >> 20

    @property
    def low_mib(self) -> int:
        least, most = _LOW_MIB
        return min(max(self.size_mib // 10, least), most)

    def describe(self) -> volume_pb2.Pool:
        free_mib, pressure = self.free_mib, DISK_PRESSURE_UNSPECIFIED
        if free_mib < self.low_mib:
            pressure = DISK_PRESSURE_FULL if free_mib < _RESERVE_MIB else DISK_PRESSURE_LOW
        return volume_pb2.Pool(
            size_mib=self.size_mib,
            free_mib=free_mib,
            pressure=pressure,
            snapshot_ids=self.users_snapshots(),
        )

    def users_snapshots(self) -> list[str]:
        names = (folder.name for folder in (self.layout.pool / "snapshots").iterdir())
        return sorted(name for name in names if name.startswith(f"{SNAPSHOT_PREFIX}-"))

    def import_image(self, image: str) -> int:
        """Returns the size of its disk in MiB, or 0 if it has none."""
        target = self.layout.image(image)
        if not target.exists():
            if not (self._cache / image).is_dir():
                raise NotFoundError(f"image {image} is not built; run `sudo skerry setup`")
            with self.scratch() as partial:
                tools.run("cp", "--recursive", "--reflink=auto", self._cache / image, partial)
                self.publish(partial, target, _image_instance(partial))
        return (target / DISK).stat().st_size >> 20 if (target / DISK).exists() else 0

    def clone_disk(self, machine_id: str, source: Path | None, size_mib: int) -> None:
        """`source` is the folder of an image or a snapshot. With none, the machine has its disk."""
        target = self.layout.live(machine_id)
        if target.exists():
            if (target / DISK).stat().st_size < size_mib << 20:
                os.truncate(target / DISK, size_mib << 20)
            return
        if source is None:
            raise NotFoundError(
                f"the node no longer has the disk of sandbox {machine_id}; roll it back to a "
                "checkpoint, or delete it",
                "DISK_LOST",
            )
        if not source.exists():
            raise NotFoundError(f"{source.name} is not in the node's pool", "SOURCE_NOT_FOUND")
        source_mib = file_in(source, DISK).stat().st_size >> 20
        if ids.has_form(SNAPSHOT_PREFIX, source.name):
            # A reboot that failed may have grown a disk beyond the size on record.
            size_mib = max(size_mib, source_mib)
        elif source_mib > size_mib:
            raise InvalidArgumentError(f"a disk of {size_mib} MiB cannot hold {source.name}")
        self.check_room()
        with self.scratch() as partial:
            if (source / FROZEN).exists() and Lineage.of(source).is_fragmented:
                btrfs.snapshot(source / FROZEN, partial)
            else:
                btrfs.create_subvolume(partial)
                for name in set(LIVE_FILES).intersection(file_names(source)):
                    files.reflink(file_in(source, name), partial / name)
            # The VMM's uid passes through it to its files, and can add or rename none.
            partial.chmod(0o711)
            os.truncate(partial / DISK, size_mib << 20)
            if not ids.has_form(SNAPSHOT_PREFIX, source.name):
                (partial / _ORIGIN).write_text(str(source.relative_to(self.layout.pool)))
            uses.begin(partial, source.name)
            partial.rename(target)

    def delete_disk(self, machine_id: str) -> None:
        self._discard(self.layout.live(machine_id))
        self._discard(self.layout.saved(machine_id))

    def commit_snapshot(self, machine_id: str, snapshot_id: str, disk_only: bool = False) -> None:
        target, saved = self.layout.snapshot(snapshot_id), self.layout.saved(machine_id)
        if target.exists():
            return
        try:
            self.check_room()
            if disk_only:
                self._discard(saved)
                saved.mkdir(mode=0o700)
                btrfs.snapshot(self.layout.live(machine_id), saved / FROZEN)
                (saved / FROZEN / MEMORY).unlink(missing_ok=True)
            is_users = ids.has_form(SNAPSHOT_PREFIX, snapshot_id)
            self.publish(saved, target, snapshot_id if is_users else ids.new("base"))
            for role in (DISK,) if disk_only else (DISK, MEMORY):
                # The one that it replaces is the parent that it will be compared with.
                self.mark_used(uses.mark(self.layout.live(machine_id), role, snapshot_id))
        finally:
            self._discard(saved)

    def list_snapshots(self) -> list[str]:
        folders = (self.layout.pool / "snapshots").iterdir()
        return [folder.name for folder in sorted(folders, key=lambda each: each.stat().st_mtime)]

    def delete_snapshot(self, snapshot_id: str) -> None:
        self._discard(self.layout.snapshot(snapshot_id))

    def mark_used(self, snapshot_id: str) -> None:
        if ids.has_form(SNAPSHOT_PREFIX, snapshot_id):
            # It may have gone, and on a full disk even this may fail.
            with suppress(OSError):
                os.utime(self.layout.snapshot(snapshot_id))

    def last_use(self, snapshot_id: str) -> float | None:
        with suppress(FileNotFoundError):
            return self.layout.snapshot(snapshot_id).stat().st_mtime
        return None

    def remove_now(self, folder: Path) -> None:
        """Returns when its space shows as free. btrfs would get round to that within minutes."""
        files.remove_tree(folder)
        pool, home = self.layout.pool, self.layout.home
        tools.run("btrfs", "filesystem", "sync", pool)
        if pool.is_mount() and shutil.disk_usage(home).free < shutil.disk_usage(pool).free:
            # It is the disk under a sparse pool that is short.
            tools.run("fstrim", pool)

    def kept_layers(self) -> dict[str, Path]:
        """By the digest of the chain that gives each."""
        found = dict[str, Path]()
        for id in self.users_snapshots():
            with suppress(FileNotFoundError):
                kept = (self.layout.snapshot(id) / KEPT_LAYERS).iterdir()
                found.update((path.name, path) for path in kept)
        return found

    def shared_ancestors(self, snapshot: Path) -> list[Path]:
        """The base snapshot or image that it began as, if that is known, and then every guest."""
        origin = snapshot / FROZEN / _ORIGIN
        began_as = [self.layout.pool / origin.read_text()] if origin.exists() else []
        guests = [each for each in self.layout.pool.glob("images/*") if not (each / DISK).exists()]
        return [each for each in (*began_as, *guests) if each.exists() and each != snapshot]

    def by_instance(self) -> dict[str, Path]:
        found = {}
        for folder in (*self.layout.pool.glob("images/*"), *self.layout.pool.glob("snapshots/*")):
            is_users = ids.has_form(SNAPSHOT_PREFIX, folder.name)
            with suppress(FileNotFoundError):
                found[folder.name if is_users else Lineage.of(folder).instance] = folder
        return found

    def check_room(self) -> None:
        if (free_mib := self.free_mib) < _RESERVE_MIB:
            raise ResourceExhaustedError(
                f"the node has only {free_mib} MiB of disk free; delete sandboxes or free "
                "some space",
                "DISK_FULL",
            )

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A free name. Whatever is still there at the end of the block is removed."""
        path = self._scratch / ids.new("tmp")
        try:
            yield path
        finally:
            files.remove_tree(path)

    def publish(self, folder: Path, target: Path, instance: str) -> None:
        """Jails share these files, so every VMM's uid can read them and none can write."""
        paths = [file_in(folder, name) for name in file_names(folder)]
        every = itertools.chain(*(btrfs.extents(each) for each in paths if each.name in LIVE_FILES))
        is_fragmented = any(itertools.islice(every, _MAX_REFLINKED_EXTENTS, None))
        Lineage(instance, is_fragmented).write(folder)
        for path in (*paths, folder / _LINEAGE):
            os.chown(path, 0, 0)
            path.chmod(0o444)
            files.sync(path)
        folder.rename(target)
        files.sync(target.parent)

    def _discard(self, folder: Path) -> None:
        if folder.exists():
            with self.scratch() as doomed:
                folder.rename(doomed)


def _image_instance(folder: Path) -> str:
    """The same on every node that has a copy. Each build's filesystem begins with a random UUID."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(f"{path.name} {path.stat().st_size}".encode() + file.read(1 << 16))
    return ids.derived("image", digest.hexdigest())
