"""Whole folders, in and out, as batches of pieces. The image needs no tar."""

import errno
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from skerry_guest.agent import contents
from skerry_guest.agent.entries import outline
from skerry_guest.agent.jobs import Steps
from skerry_guest.protocol import Frame, Header
from skerry_guest.stepping import Batch, unpack


def download(top: Path, measure: bool, step_bytes: int) -> Steps:
    total = sum(s.st_size for _, _, s in _walk(top) if stat.S_ISREG(s.st_mode)) if measure else 0
    batch = Batch(step_bytes)
    with closing(_pieces(top, batch.item_bytes)) as pieces:
        for piece, data in pieces:
            if batch.is_full:
                yield batch.frame(total=total)
                batch = Batch(step_bytes)
            batch.add({**piece, "size": len(data)}, data)
    return batch.frame(total=total)


def upload(top: Path) -> Steps:
    unfinished = ExitStack()
    with closing(_Builder(top, unfinished)) as builder, unfinished:
        while True:
            step = yield Frame({})
            pieces, data = unpack(step)
            for piece in pieces:
                builder.add(piece, data[: piece["size"]])
                data = data[piece["size"] :]
            if step.header["finish"]:
                builder.leave_folders("")
                return Frame({})


def _walk(top: Path) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yields each entry's relative path, its whole path and its status. Some vanish meanwhile."""
    status = top.stat()
    if not stat.S_ISDIR(status.st_mode):
        contents.check_regular(top, status)
    yield "", str(top), status
    prefix = len(f"{top}/")
    folders = [os.scandir(f"{top}/")] if stat.S_ISDIR(status.st_mode) else []
    try:
        while folders:
            if (entry := next(folders[-1], None)) is None:
                folders.pop()
                continue
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(os.scandir(entry.path))
                yield entry.path[prefix:], entry.path, status
    finally:
        for folder in folders:
            folder.close()


def _pieces(top: Path, piece_bytes: int) -> Generator[tuple[Header, bytes], None, None]:
    for name, path, status in _walk(top):
        piece = {**outline(path, status), "path": name}
        if not stat.S_ISREG(status.st_mode) or (name and not status.st_size):
            yield piece, b""
            continue
        flags = os.O_NOFOLLOW if name else 0
        with suppress(FileNotFoundError), contents.reading(path, flags) as (descriptor, status):
            left = status.st_size if name else contents.extent(status)
            while True:
                data = os.read(descriptor, min(left, piece_bytes))
                left = left - len(data) if data else 0
                yield {**piece, "continues": left > 0}, data
                if not left:
                    break


class _Builder:
    """The node has checked that the pieces are in order."""

    def __init__(self, top: Path, unfinished: ExitStack) -> None:
        self._top = top
        self._unfinished = unfinished
        self._draft: int | None = None
        # Those that were made or unlocked to be filled. They get their modes and times afterwards.
        self._folders: list[Header] = []

    def add(self, piece: Header, data: memoryview) -> None:
        if name := piece["path"]:
            self.leave_folders(name)
            path = f"{self._top}/{name}"
        else:
            self._top.parent.mkdir(parents=True, exist_ok=True)
            path = os.path.realpath(self._top) if piece["type"] == "file" else str(self._top)
        if piece["type"] == "folder":
            self._add_folder(Path(path), piece)
        elif piece["type"] == "symlink":
            _add_link(Path(path), piece["target"])
        elif self._draft is not None or piece["continues"] or not _create(path, piece, data):
            self._add_to_draft(Path(path), piece, data)

    def leave_folders(self, name: str) -> None:
        """Finishes those that do not hold `name`. The empty name finishes all."""
        while self._folders and not (name and name.startswith(self._folders[-1]["prefix"])):
            folder = self._folders.pop()
            _set_time(self._top / folder["path"], folder)
            (self._top / folder["path"]).chmod(folder["mode"])

    def close(self) -> None:
        """A repeat of a copy that failed would take these folders for someone else's."""
        while self._folders:
            with suppress(OSError):
                self.leave_folders("")

    def _add_folder(self, path: Path, piece: Header) -> None:
        try:
            path.mkdir(piece["mode"] | 0o700)
        except FileExistsError:
            if not path.is_dir():
                raise OSError(errno.ENOTDIR, "", str(path)) from None
            if not _is_locked_copy(path.lstat(), piece["mode"]):
                return
            path.chmod(piece["mode"] | 0o700)
        self._folders.append({**piece, "prefix": piece["path"] and f"{piece['path']}/"})

    def _add_to_draft(self, path: Path, piece: Header, data: memoryview) -> None:
        if self._draft is None:
            replacing = contents.replacing(path, piece["mode"], keep_owner=False)
            self._draft = self._unfinished.enter_context(replacing)
        contents.write_all(self._draft, data)
        if not piece["continues"]:
            _set_time(self._draft, piece)
            self._draft = None
            self._unfinished.close()


def _is_locked_copy(status: os.stat_result, mode: int) -> bool:
    """Whether an earlier copy of a read-only folder would look like this."""
    is_alike = (status.st_uid, status.st_mode) == (os.geteuid(), stat.S_IFDIR | mode)
    return is_alike and mode & 0o700 != 0o700


def _create(path: str, piece: Header, data: memoryview) -> bool:
    """A small file that replaces nothing is written in place, in a third of the system calls."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    try:
        contents.write_all(descriptor, data)
        os.fchmod(descriptor, piece["mode"])
        _set_time(descriptor, piece)
    except OSError as error:
        Path(path).unlink()
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
    return True


def _add_link(path: Path, target: str) -> None:
    try:
        path.symlink_to(target)
    except FileExistsError:
        with contents.blaming(path):
            path.unlink()
            path.symlink_to(target)


def _set_time(file: int | Path, piece: Header) -> None:
    if piece["modified_ns"] is not None:
        os.utime(file, ns=(piece["modified_ns"],) * 2)
