"""Each home has a block of uids of its own, so Skerry adds no account to the machine."""

import secrets
from contextlib import suppress
from pathlib import Path

from skerry_common import files
from skerry_common.installation import UID_BLOCK
from skerry_common.layout import Layout

# Above what adduser and systemd give out, and below what some programs read as negative.
_FIRST_UID = 0x7000_0000
_BLOCKS = 4000


def uid_base(layout: Layout) -> int:
    """It is kept in the home because files there are owned by these uids."""
    path = layout.home / "uid-base"
    if not path.exists():
        chosen = _FIRST_UID + secrets.choice(_idle_blocks()) * UID_BLOCK
        files.write_atomically(path, f"{chosen}\n".encode(), durable=True)
    return int(path.read_text())


def _idle_blocks() -> list[int]:
    """Two homes with one block could signal each other's services and VMs."""
    blocks = set(range(_BLOCKS))
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            blocks.discard((process.stat().st_uid - _FIRST_UID) // UID_BLOCK)
    return list(blocks)
