"""Subvolumes and extents.

A reflink costs time for each extent of its file, and a guest's scattered writes make very many. A
subvolume's snapshot costs the same however many there are, and captures all its files at once.
"""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_SNAP_CREATE, _SUBVOL_CREATE = 0x50009401, 0x5000940E
_VOLUME_ARGUMENTS = struct.Struct("q4088s")

_FIEMAP = 0xC020660B
_FIEMAP_HEAD, _FIEMAP_EXTENT = struct.Struct("QQIII4x"), struct.Struct("QQQ16xI12x")
_FIEMAP_SYNC, _FIEMAP_BATCH = 1, 4096
_LAST, _UNWRITTEN = 0x1, 0x800
# Unknown, delayed, compressed, unaligned or inline: the address does not say what the bytes are.
_UNPLACED = 0x2 | 0x4 | 0x8 | 0x100 | 0x200


class Extent(NamedTuple):
    start: int
    end: int
    # Its place on the device less its place in the file. Two files with the same one hold the same
    # bytes there. It is None where that cannot be told.
    shift: int | None


def create_subvolume(path: Path) -> None:
    _ask_parent(path, _SUBVOL_CREATE, 0)


def snapshot(subvolume: Path, target: Path) -> None:
    """It writes out that subvolume's dirty pages first, and is durable when it returns."""
    with _opened(subvolume) as source:
        _ask_parent(target, _SNAP_CREATE, source)


def extents(path: Path) -> Iterator[Extent]:
    """In order. What they leave out reads as zeros."""
    buffer = bytearray(_FIEMAP_HEAD.size + _FIEMAP_BATCH * _FIEMAP_EXTENT.size)
    position = 0
    with _opened(path) as descriptor:
        while True:
            _FIEMAP_HEAD.pack_into(buffer, 0, position, 2**62, _FIEMAP_SYNC, 0, _FIEMAP_BATCH)
            fcntl.ioctl(descriptor, _FIEMAP, buffer)
            size = _FIEMAP_HEAD.unpack_from(buffer)[3] * _FIEMAP_EXTENT.size
            found, flags = buffer[_FIEMAP_HEAD.size : _FIEMAP_HEAD.size + size], _LAST
            for start, physical, length, flags in _FIEMAP_EXTENT.iter_unpack(found):
                if not flags & _UNWRITTEN:
                    shift = None if flags & _UNPLACED else physical - start
                    yield Extent(max(start, position), start + length, shift)
                position = start + length
            if flags & _LAST:
                return


def _ask_parent(path: Path, request: int, source: int) -> None:
    with _opened(path.parent) as parent:
        fcntl.ioctl(parent, request, bytearray(_VOLUME_ARGUMENTS.pack(source, path.name.encode())))


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
