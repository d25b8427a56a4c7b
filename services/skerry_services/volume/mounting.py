"""Puts btrfs under the pool's folder: the home's own, or a sparse file on a loop device."""

import os
import shutil
from pathlib import Path

from skerry.errors import ResourceExhaustedError
from skerry_common import linux, tools
from skerry_common.layout import Layout

_SMALLEST_POOL_BYTES = 2 << 30


def mount(layout: Layout, size_gib: int | None = None) -> None:
    layout.pool.mkdir(mode=0o700, parents=True, exist_ok=True)
    backing = _backing_file(layout)
    if os.path.ismount(layout.pool) or (not backing.exists() and _can_hold_jails(layout.pool)):
        return
    if not backing.exists():
        free_bytes = shutil.disk_usage(layout.home).free
        if free_bytes < _SMALLEST_POOL_BYTES:
            raise ResourceExhaustedError(
                f"{layout.home} has {free_bytes >> 20} MiB free, and the pool needs "
                f"{_SMALLEST_POOL_BYTES >> 20}; free some space, or set SKERRY_HOME",
                "DISK_FULL",
            )
        _format(backing, size_gib << 30 if size_gib else free_bytes * 9 // 10)
    # discard hands the space of deleted disks back to the filesystem under the sparse file.
    tools.run("mount", "-t", "btrfs", "-o", "loop,noatime,discard=async", backing, layout.pool)
    layout.pool.chmod(0o700)


def unmount(layout: Layout) -> None:
    """The loop device goes with the last mount."""
    if _backing_file(layout).exists() and layout.pool.exists():
        linux.unmount(layout.pool)
        # Removing the mount point also detaches the copies that other mount namespaces hold.
        layout.pool.rmdir()


def _can_hold_jails(folder: Path) -> bool:
    """A jail has its own /dev/kvm and its own copy of Firecracker."""
    is_btrfs = tools.run("stat", "--file-system", "--format=%T", folder).strip() == "btrfs"
    return is_btrfs and not os.statvfs(folder).f_flag & (os.ST_NODEV | os.ST_NOEXEC)


def _backing_file(layout: Layout) -> Path:
    return layout.home / "pool.btrfs"


def _format(backing: Path, size_bytes: int) -> None:
    partial = backing.with_suffix(".partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.truncate(size_bytes >> 20 << 20)
    # A second copy of the metadata in the same file would protect nothing.
    tools.run("mkfs.btrfs", "--quiet", "--nodiscard", "--metadata", "single", partial)
    partial.rename(backing)
