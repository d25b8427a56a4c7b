"""Reads a local file or folder as the pieces of a tree."""

import os
import stat
from collections.abc import Generator, Iterator
from pathlib import Path

from skerry._paths import to_wire
from skerry._sources import CHUNK_BYTES
from skerry._tree_order import MAX_PIECES
from skerry.errors import InvalidArgumentError, quoted
from skerry.v1 import file_pb2 as pb

_TYPES = {
    stat.S_IFREG: pb.FILE_TYPE_FILE,
    stat.S_IFDIR: pb.FILE_TYPE_FOLDER,
    stat.S_IFLNK: pb.FILE_TYPE_SYMLINK,
}


def check_source(top: Path) -> None:
    mode = top.stat().st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise InvalidArgumentError(f"{quoted(str(top))} is not a file or a folder")


def measure(top: Path) -> int:
    return sum(status.st_size for _, status in _walk(top) if stat.S_ISREG(status.st_mode))


def batches(top: Path) -> Generator[list[pb.TreePiece], None, None]:
    """Each fits in one request."""
    batch: list[pb.TreePiece] = []
    size = 0
    for piece, data_bytes in _pieces(top):
        cost = data_bytes + len(piece.path) + len(piece.link_target)
        if batch and (len(batch) == MAX_PIECES or size + cost > CHUNK_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += cost
    yield batch


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """A link is followed at the top, and nowhere below."""
    waiting = [""]
    while waiting:
        name = waiting.pop()
        status = (top / name).stat(follow_symlinks=not name)
        yield name, status
        if stat.S_ISDIR(status.st_mode):
            held = sorted((each.name for each in (top / name).iterdir()), reverse=True)
            waiting += (f"{name}/{each}" if name else each for each in held)


def _pieces(top: Path) -> Iterator[tuple[pb.TreePiece, int]]:
    for name, status in _walk(top):
        entry = pb.TreePiece(
            path=to_wire(os.fsencode(name)),
            type=_TYPES.get(stat.S_IFMT(status.st_mode), pb.FILE_TYPE_OTHER),
            mode=stat.S_IMODE(status.st_mode) & 0o1777,
        )
        entry.modify_time.FromNanoseconds(status.st_mtime_ns)
        if entry.type == pb.FILE_TYPE_SYMLINK:
            # A `Path` would tidy what the link holds.
            entry.link_target = to_wire(os.readlink(bytes(top / name)))  # noqa: PTH115
        if entry.type != pb.FILE_TYPE_FILE:
            yield entry, 0
            continue
        with (top / name).open("rb") as file:
            while len(data := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
                piece = pb.TreePiece(data=data, continues=True)
                piece.MergeFrom(entry)
                yield piece, len(data)
            entry.data = data
            yield entry, len(data)
