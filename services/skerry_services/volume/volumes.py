"""Named volumes in the pool. One at rest is a snapshot with a disk and nothing else."""

import os
from pathlib import Path

from skerry_common import btrfs, files, tools
from skerry_common.layout import DISK, FROZEN, VOLUMES, file_in
from skerry_services.volume import uses
from skerry_services.volume.pool import Pool

# The file reads as zeros already, so nothing in it needs clearing.
_FORMAT = ("-q", "-F", "-b", "4096", "-m", "0", "-E", "lazy_itable_init=1,lazy_journal_init=1")


def clone(pool: Pool, machine_id: str, slot: int, snapshot_id: str, size_mib: int) -> None:
    target = pool.layout.live(machine_id) / VOLUMES[slot]
    if target.exists():
        return
    pool.check_room()
    partial = target.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    if snapshot_id:
        files.reflink(file_in(pool.layout.snapshot(snapshot_id), DISK), partial)
    else:
        partial.touch(0o600)
        os.truncate(partial, size_mib << 20)
        tools.run("mkfs.ext4", *_FORMAT, partial)
    uses.mark(target.parent, target.name, snapshot_id)
    partial.rename(target)


def commit(pool: Pool, snapshot_id: str, source: Path, slot: int) -> bool:
    """`source` is a machine's subvolume or a snapshot's folder. False if it lacks the volume."""
    volume, target = file_in(source, VOLUMES[slot]), pool.layout.snapshot(snapshot_id)
    if not target.exists() and volume.exists():
        with pool.scratch() as folder:
            folder.mkdir(mode=0o700)
            btrfs.create_subvolume(folder / FROZEN)
            files.reflink(volume, file_in(folder, DISK))
            pool.publish(folder, target, snapshot_id)
    return target.exists()
