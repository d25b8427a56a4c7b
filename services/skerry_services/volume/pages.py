"""Which 4 KiB pages of a file differ from its parent's, and those pages as packs."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from skerry_common import btrfs, files
from skerry_common.btrfs import Extent

PAGE_BYTES = 4096
PACK_BYTES = 16 << 20

_BLOCK_PAGES = 256
_ZERO_PAGE = bytes(PAGE_BYTES)

# Page numbers, in order, apart from one another.
Ranges = list[tuple[int, int]]


class Run(NamedTuple):
    first: int
    length: int
    # A run of zeros takes no room in its pack.
    is_zero: bool


def join(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: Ranges = []
    for first, end in sorted(ranges):
        if joined and first <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((first, end))
    return joined


def unshared(ours: Iterable[Extent], theirs: Iterable[Extent]) -> Ranges:
    """The pages where two files do not point at the same blocks, and so may differ."""
    sides, found, position = (iter(ours), iter(theirs)), [], 0
    current = [next(side, None) for side in sides]
    while present := [extent for extent in current if extent]:
        position = max(position, min(extent.start for extent in present))
        here = [extent for extent in present if extent.start <= position]
        end = min(extent.end if extent.start <= position else extent.start for extent in present)
        if len(here) < 2 or here[0].shift is None or here[0].shift != here[1].shift:
            found.append((position // PAGE_BYTES, -(-end // PAGE_BYTES)))
        position = end
        current = [
            next(side, None) if extent and extent.end <= end else extent
            for side, extent in zip(sides, current, strict=True)
        ]
    return join(found)


def changed(path: Path, parent: Path | None) -> tuple[Ranges, int]:
    """The extents say where to look, so the cost follows the changes and not the file's size.

    Also returns how many more pages have blocks of their own, with the bytes that they had.
    """
    if parent is None:
        return unshared(btrfs.extents(path), ()), 0
    if path.samefile(parent):
        return [], 0
    candidates = unshared(btrfs.extents(path), btrfs.extents(parent))
    with _reading(path) as ours, _reading(parent) as theirs:
        ranges = join(
            (number, number + 1)
            for (number, new), (_, old) in zip(
                _pages(ours, candidates), _pages(theirs, candidates), strict=True
            )
            if new != old
        )
    return ranges, count(candidates) - count(ranges)


def count(ranges: Ranges) -> int:
    return sum(end - first for first, end in ranges)


def rebuild(path: Path, parent: Path, ranges: Ranges) -> None:
    """Gives a file the same content anew, sharing all but these pages with its parent."""
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    try:
        files.reflink(parent, partial, mode=0o444)
        for runs, content in pack(path, ranges):
            unpack(partial, runs, content, is_blank=False)
        files.sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def pack(path: Path, ranges: Ranges) -> Generator[tuple[list[Run], bytes], None, None]:
    with _reading(path) as descriptor:
        runs: list[Run] = []
        content: list[bytes] = []
        for number, page in _pages(descriptor, ranges):
            is_zero = page == _ZERO_PAGE
            if runs and runs[-1].is_zero == is_zero and runs[-1].first + runs[-1].length == number:
                runs[-1] = Run(runs[-1].first, runs[-1].length + 1, is_zero)
            else:
                runs.append(Run(number, 1, is_zero))
            if not is_zero:
                content.append(page)
            if len(content) * PAGE_BYTES == PACK_BYTES:
                yield runs, b"".join(content)
                runs, content = [], []
        if runs:
            yield runs, b"".join(content)


def unpack(path: Path, runs: Iterable[Run], content: bytes, *, is_blank: bool) -> None:
    """Zeros need not be written to a file that `is_blank`."""
    rest = memoryview(content)
    with path.open("r+b") as file:
        for first, length, is_zero in runs:
            file.seek(first * PAGE_BYTES)
            if not is_zero:
                file.write(rest[: length * PAGE_BYTES])
                rest = rest[length * PAGE_BYTES :]
            elif not is_blank:
                file.writelines(itertools.repeat(_ZERO_PAGE, length))


def _pages(descriptor: int, ranges: Ranges) -> Iterator[tuple[int, bytes]]:
    """What lies past the file's end reads as zeros."""
    for first, end in ranges:
        for start in range(first, end, _BLOCK_PAGES):
            size = min(end - start, _BLOCK_PAGES) * PAGE_BYTES
            block = os.pread(descriptor, size, start * PAGE_BYTES).ljust(size, b"\0")
            for offset in range(0, size, PAGE_BYTES):
                yield start + offset // PAGE_BYTES, block[offset : offset + PAGE_BYTES]


@contextmanager
def _reading(path: Path) -> Iterator[int]:
    with path.open("rb", buffering=0) as file:
        # Reading ahead of scattered pages would read the whole file.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield file.fileno()
