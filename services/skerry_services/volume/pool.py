"""The files in the pool. Each appears whole or not at all, so every operation can be repeated."""

import os
import shutil
from pathlib import Path

from skerry.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError
from skerry_common import files, ids, tools
from skerry_common.layout import Layout

# What is kept for the machines that already run.
_RESERVE_BYTES = 512 << 20


class Pool:
    def __init__(self, layout: Layout, cache: Path) -> None:
        self._layout = layout
        self._cache = cache
        self._scratch = layout.pool / "scratch"
        files.remove_tree(self._scratch)
        for name in ("images", "disks", "saved", "snapshots", "scratch"):
            (layout.pool / name).mkdir(mode=0o700, exist_ok=True)

    @property
    def size_mib(self) -> int:
        return shutil.disk_usage(self._layout.pool).total >> 20

    def import_image(self, image: str) -> int:
        """Returns the size of its disk in MiB, or 0 if it has none."""
        target = self._layout.image(image)
        if not target.exists():
            if not (self._cache / image).is_dir():
                raise NotFoundError(f"image {image} is not built; run `sudo skerry setup`")
            partial = self._new_scratch()
            tools.run("cp", "--recursive", "--reflink=auto", self._cache / image, partial)
            self._publish(partial, target)
        return (target / "disk").stat().st_size >> 20 if (target / "disk").exists() else 0

    def clone_disk(self, machine_id: str, source: Path, size_mib: int) -> None:
        """`source` is the folder of an image or a snapshot."""
        target = self._layout.disk(machine_id)
        if target.exists():
            return
        if not source.exists():
            raise NotFoundError(f"{source.name} is not in the node's pool", "SOURCE_NOT_FOUND")
        if (source / "disk").stat().st_size > size_mib << 20:
            raise InvalidArgumentError(f"a disk of {size_mib} MiB cannot hold {source.name}")
        self._check_room()
        partial = self._new_scratch()
        try:
            files.reflink(source / "disk", partial)
            os.truncate(partial, size_mib << 20)
            partial.rename(target)
        finally:
            partial.unlink(missing_ok=True)

    def delete_disk(self, machine_id: str) -> None:
        self._layout.disk(machine_id).unlink(missing_ok=True)
        files.remove_tree(self._layout.saved(machine_id))

    def commit_snapshot(self, machine_id: str, snapshot_id: str) -> None:
        """The machine must still be in the pause in which its memory was saved."""
        target, saved = self._layout.snapshot(snapshot_id), self._layout.saved(machine_id)
        if not target.exists():
            (saved / "disk").unlink(missing_ok=True)
            files.reflink(self._layout.disk(machine_id), saved / "disk")
            self._publish(saved, target)

    def list_snapshots(self) -> list[str]:
        folders = (self._layout.pool / "snapshots").iterdir()
        return [folder.name for folder in sorted(folders, key=lambda each: each.stat().st_mtime)]

    def delete_snapshot(self, snapshot_id: str) -> None:
        folder = self._layout.snapshot(snapshot_id)
        if folder.exists():
            files.remove_tree(folder.rename(self._new_scratch()))

    def _check_room(self) -> None:
        """The pool may be a sparse file, which can promise more than the disk under it has."""
        free_bytes = min(
            shutil.disk_usage(each).free for each in (self._layout.pool, self._layout.home)
        )
        if free_bytes < _RESERVE_BYTES:
            raise ResourceExhaustedError(
                f"the node has only {free_bytes >> 20} MiB of disk free; delete sandboxes or free "
                "some space",
                "DISK_FULL",
            )

    def _new_scratch(self) -> Path:
        return self._scratch / ids.new("tmp")

    def _publish(self, folder: Path, target: Path) -> None:
        """Jails hard-link these files, so every VMM's uid can read them and none can write."""
        for path in folder.iterdir():
            path.chmod(0o444)
            files.sync(path)
        folder.rename(target)
        files.sync(target.parent)
