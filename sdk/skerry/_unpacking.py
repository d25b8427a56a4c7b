"""Saves a tree that a guest sent, and lets none of it out of its destination.

Every entry is made by a bare name, in a folder that is held open and was reached without following
a link. A file takes the place of whatever had its name, so it is never written through a link of
either kind.
"""

import errno
import os
import secrets
import stat
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from skerry._paths import from_wire
from skerry._tree_order import TreeOrder
from skerry.v1 import file_pb2 as pb

# No set-user-id, set-group-id or sticky bit is taken from a guest.
_PERMISSIONS = 0o777


class Unpacker:
    """With `follow`, the user named `destination` itself, and it may be a link to a folder."""

    def __init__(self, destination: Path, follow: bool) -> None:
        self._destination = destination
        self._follow = follow
        self._order = TreeOrder()
        # The folder above the destination, then each open one, with its piece if that applies.
        self._folders: list[tuple[int, pb.TreePiece | None]] = []
        self._draft: tuple[IO[bytes], str] | None = None
        # A cancelled download closes this while another thread may still be adding to it.
        self._lock = threading.Lock()
        self._is_closed = False

    def add(self, pieces: Iterable[pb.TreePiece]) -> None:
        with self._lock:
            for piece in pieces if not self._is_closed else ():
                depth, path = self._order.check(piece), from_wire(piece.path)
                try:
                    self._add(piece, depth, path.rpartition("/")[2])
                except OSError as error:
                    where = str(self._destination / path)
                    raise OSError(error.errno, error.strerror, where) from None

    def finish(self) -> None:
        self._order.check_end()
        self._leave_folders(0)

    def close(self) -> None:
        """Takes away a file that is not whole. Folders get their modes, as a repeat sets none."""
        with self._lock, ExitStack() as held:
            self._is_closed = True
            held.callback(self._abandon_folders)
            if self._draft:
                held.callback(self._draft[0].close)
                os.unlink(self._draft[1], dir_fd=self._folders[-1][0])

    def _add(self, piece: pb.TreePiece, depth: int, name: str) -> None:
        if not self._folders:
            self._destination.parent.mkdir(parents=True, exist_ok=True)
            self._folders.append((os.open(self._destination.parent, os.O_DIRECTORY), None))
        self._leave_folders(depth + 1)
        name, folder = name or self._destination.name or ".", self._folders[-1][0]
        if piece.type == pb.FILE_TYPE_FOLDER:
            self._enter(piece, name, folder, follow=self._follow and not depth)
        elif piece.type == pb.FILE_TYPE_FILE:
            if self._follow and not (depth or self._draft):
                _check_replaceable(name, folder)
            self._write(piece, name, folder)
        elif piece.type == pb.FILE_TYPE_SYMLINK:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.symlink(from_wire(piece.link_target), name, dir_fd=folder)

    def _enter(self, piece: pb.TreePiece, name: str, folder: int, follow: bool) -> None:
        try:
            os.mkdir(name, piece.mode & _PERMISSIONS | 0o700, dir_fd=folder)
            is_new = True
        except FileExistsError:
            is_new = False
        try:
            inner = os.open(name, os.O_DIRECTORY | (0 if follow else os.O_NOFOLLOW), dir_fd=folder)
        except OSError as error:
            if error.errno in (errno.ELOOP, errno.ENOTDIR):
                raise OSError(errno.ENOTDIR, "A link or a file is in a folder's place") from None
            raise
        # A piece keeps its whole response in memory, and a copy does not.
        kept = pb.TreePiece(mode=piece.mode, modify_time=piece.modify_time)
        is_locked = not is_new and _is_locked_copy(os.fstat(inner), piece.mode & _PERMISSIONS)
        self._folders.append((inner, kept if is_new or is_locked else None))
        if is_locked:
            os.fchmod(inner, piece.mode & _PERMISSIONS | 0o700)

    def _write(self, piece: pb.TreePiece, name: str, folder: int) -> None:
        if self._draft is None:
            draft = f".skerry-{secrets.token_hex(8)}"
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            self._draft = os.fdopen(descriptor, "wb"), draft
        file, draft = self._draft
        file.write(piece.data)
        if not piece.continues:
            file.flush()
            _dress(file.fileno(), piece)
            file.close()
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            self._draft = None

    def _leave_folders(self, kept: int) -> None:
        while len(self._folders) > kept:
            descriptor, piece = self._folders.pop()
            try:
                if piece:
                    _dress(descriptor, piece)
            finally:
                os.close(descriptor)

    def _abandon_folders(self) -> None:
        while self._folders:
            with suppress(OSError):
                self._leave_folders(0)


def _is_locked_copy(status: os.stat_result, mode: int) -> bool:
    """Whether an earlier copy of a read-only folder would look like this."""
    is_alike = (status.st_uid, stat.S_IMODE(status.st_mode)) == (os.geteuid(), mode)
    return is_alike and mode & 0o700 != 0o700


def _check_replaceable(name: str, folder: int) -> None:
    """Whoever names /dev/null or /dev/stdout does not mean it to be replaced."""
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            raise OSError(errno.EEXIST, "A folder, a link or a device is in a file's place")


def _dress(descriptor: int, piece: pb.TreePiece) -> None:
    os.fchmod(descriptor, piece.mode & _PERMISSIONS)
    os.utime(descriptor, ns=(piece.modify_time.ToNanoseconds(),) * 2)
