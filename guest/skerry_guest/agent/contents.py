"""Opening a file to read it, and replacing one in a single step."""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from skerry_guest.agent.acting import refuse

# A draft has such a name for a moment. It tells a watch whether the file is a new one.
DRAFT_NAME = re.compile(r"\.skerry-(new|old)-[0-9a-f]{16}")
# Kept open, because a thread that is confined to a folder has no /proc.
_DESCRIPTORS = os.open("/proc/self/fd", os.O_PATH | os.O_DIRECTORY)


def check_regular(path: str | Path, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "", str(path))
    if not stat.S_ISREG(status.st_mode):
        raise refuse("NOT_A_FILE", str(path), "is a FIFO, a socket or a device; use a command")


@contextmanager
def reading(path: str | Path, flags: int = 0) -> Iterator[tuple[int, os.stat_result]]:
    """Never waits, even if a FIFO has taken the file's place since the caller looked."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags)
    try:
        status = os.fstat(descriptor)
        check_regular(path, status)
        yield descriptor, status
    finally:
        os.close(descriptor)


def extent(status: os.stat_result) -> int:
    """How far to read. A file that grows must still end, and those in /proc have no size."""
    return status.st_size or sys.maxsize


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


@contextmanager
def blaming(path: str | Path) -> Iterator[None]:
    """The caller has never heard of a draft's name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def draft_name(folder: Path, is_new: bool) -> Path:
    return folder / f".skerry-{'new' if is_new else 'old'}-{os.urandom(8).hex()}"


@contextmanager
def replacing(path: Path, mode: int | None, *, keep_owner: bool) -> Iterator[int]:
    """Yields a draft, which takes the place of `path` if the block ends well.

    Until then it has no name, so not even a power cut leaves it behind.
    """
    with blaming(path), ExitStack() as held:
        old = _status(path)
        if old and stat.S_ISLNK(old.st_mode):
            old = None
        if old:
            check_regular(path, old)
        folder = next(each for each in path.parents if each.exists())
        name = draft_name(folder, is_new=old is None)
        held.callback(name.unlink, missing_ok=True)
        try:
            draft, is_named = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600), False
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            draft, is_named = _named_draft(name, path), True
        held.callback(os.close, draft)
        yield draft
        if old and keep_owner:
            # Only root can give a file away.
            with suppress(PermissionError):
                os.fchown(draft, old.st_uid, old.st_gid)
        os.fchmod(draft, mode if mode is not None else old.st_mode & 0o777 if old else 0o644)
        if not is_named:
            os.link(str(draft), name, src_dir_fd=_DESCRIPTORS)
        if folder != path.parent:
            path.parent.mkdir(parents=True, exist_ok=True)
        name.rename(path)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except FileNotFoundError:
        return None


def _named_draft(name: Path, path: Path) -> int:
    try:
        return os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    except FileNotFoundError:
        # As in /proc.
        raise refuse("NOT_A_FILE", str(path), "cannot be replaced; use a command") from None
