"""File operations that the standard library lacks."""

import fcntl
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

_FICLONE = 0x40049409


def write_atomically(
    path: Path,
    content: bytes,
    *,
    mode: int = 0o600,
    owner: int = -1,
    group: int = -1,
    durable: bool = False,
) -> None:
    """A reader sees the old content or the new. With `durable`, so does one after a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        os.fchown(file.fileno(), owner, group)
        os.fchmod(file.fileno(), mode)
        file.write(content)
    if durable:
        sync(partial)
    partial.replace(path)
    if durable:
        sync(path.parent)


def rewrite(path: Path, content: bytes) -> None:
    """Durably. An operator may have given the file to another account, which keeps it."""
    try:
        earlier = path.stat()
    except FileNotFoundError:
        return write_atomically(path, content, durable=True)
    mode, owner, group = stat.S_IMODE(earlier.st_mode), earlier.st_uid, earlier.st_gid
    return write_atomically(path, content, mode=mode, owner=owner, group=group, durable=True)


def reflink(source: Path, target: Path, *, mode: int = 0o600) -> None:
    """Makes a new file that shares the source's blocks.

    Neither name is followed if it is a link, as either may be in a jail that a VMM can write to.
    """
    with (
        os.fdopen(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as original,
        os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as copy,
    ):
        fcntl.ioctl(copy, _FICLONE, original.fileno())
        os.fchmod(copy.fileno(), mode)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path, mode: int, owner: int = 0, group: int = 0) -> None:
    """Ends with exactly this mode and owner, whatever the umask or an earlier run left."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.chown(path, owner, group)
    path.chmod(mode)


def remove_tree(path: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path)
