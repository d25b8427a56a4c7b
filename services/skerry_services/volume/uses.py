"""Which stored snapshots each machine stands on: it shares their blocks, or is compared with them.

They are extended attributes of its subvolume, which outlast a restart and go with the machine.
"""

import os
from contextlib import suppress
from pathlib import Path

from skerry_common.layout import Layout

_PREFIX = "user.skerry.uses."


def begin(subvolume: Path, origin: str) -> None:
    """One that is a btrfs snapshot of another machine's has come with that machine's."""
    for name in _names(subvolume):
        os.removexattr(subvolume, name)
    mark(subvolume, "origin", origin)


def mark(subvolume: Path, role: str, snapshot_id: str) -> str:
    """Returns the one that had that role before, if any did."""
    name = _PREFIX + role
    before = os.getxattr(subvolume, name).decode() if name in _names(subvolume) else ""
    os.setxattr(subvolume, name, snapshot_id.encode())
    return before


def of_all(layout: Layout) -> set[str]:
    found = set[str]()
    for subvolume in (layout.pool / "disks").iterdir():
        with suppress(FileNotFoundError):
            found.update(os.getxattr(subvolume, name).decode() for name in _names(subvolume))
    return found


def _names(subvolume: Path) -> list[str]:
    return [name for name in os.listxattr(subvolume) if name.startswith(_PREFIX)]
