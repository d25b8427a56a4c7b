"""A VMM's folder. Files have the same names in every jail, because a snapshot records them."""

import asyncio
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path

from skerry_common import files, layout, linux

KERNEL, INITRD, TOOLS = GUEST_FILES = ("kernel", "initrd", "tools")
# Where the machine's subvolume is mounted, since no hard link can lead into one.
_LIVE = "live"
DISK = f"{_LIVE}/{layout.DISK}"
MEMORY = f"{_LIVE}/{layout.MEMORY}"
# The memory of the snapshot that it was restored from, for a VMM that maps that privately.
RESTORED_MEMORY = "restored-memory"
STATE = "state"
_PLACEHOLDER_BYTES = 1 << 20


@dataclass(frozen=True)
class Jail:
    """`folder` is root's. `root`, inside it, is the VMM's, and nothing found there is trusted."""

    folder: Path
    uid: int
    namespace: Path

    @property
    def machine_id(self) -> str:
        return self.folder.name

    @property
    def root(self) -> Path:
        return self.folder / "root"

    def furnish(self, guest: Path, live: Path) -> None:
        """`guest` is the folder of a guest image or of a snapshot."""
        self.folder.mkdir(mode=0o700, parents=True)
        files.make_folder(self.root, 0o700, self.uid, self.uid)
        for name in GUEST_FILES:
            # The second link stays out of the VMM's reach, for the next snapshot to keep.
            (self.folder / name).hardlink_to(guest / name)
            self.share(guest / name, name)
        (self.root / _LIVE).mkdir()
        linux.mount(live, self.root / _LIVE, flags=linux.MS_BIND)
        present = [name for name in layout.LIVE_FILES if (live / name).exists()]
        for name in present:
            self.hand_over(f"{_LIVE}/{name}")
            (live / name).chmod(0o600)
        # A restored VM cannot gain devices, so even a slot with no volume has a drive.
        for name in layout.VOLUMES:
            if name in present:
                (self.root / name).symlink_to(f"{_LIVE}/{name}")
            else:
                self.create(name, _PLACEHOLDER_BYTES)

    def share(self, source: Path, name: str) -> None:
        """A hard link shares the page cache with every other jail. A reflink would not."""
        (self.root / name).hardlink_to(source)

    def share_memory(self, source: Path) -> None:
        """So does a mount."""
        (self.root / RESTORED_MEMORY).touch()
        linux.mount(source, self.root / RESTORED_MEMORY, flags=linux.MS_BIND)

    def create(self, name: str, size_bytes: int) -> None:
        descriptor = os.open(self.root / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.ftruncate(descriptor, size_bytes)
            os.fchown(descriptor, self.uid, self.uid)
        finally:
            os.close(descriptor)

    def hand_over(self, name: str) -> None:
        os.chown(self.root / name, self.uid, self.uid, follow_symlinks=False)


def remove(folder: Path) -> None:
    """The VMM must have ended. What is mounted in its jail is left whole."""
    for name in (_LIVE, RESTORED_MEMORY):
        linux.unmount(folder / "root" / name)
    files.remove_tree(folder)


async def connect_unix(path: Path) -> socket.socket:
    """Connects whatever the path's length, and never through a link that a VMM has planted."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            raise ConnectionRefusedError(f"{path.name} is not a socket")
        return await connect(socket.socket(socket.AF_UNIX), f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


async def connect(sock: socket.socket, address: str | tuple[str, int]) -> socket.socket:
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock
