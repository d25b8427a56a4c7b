"""A build's context: a tar archive that is listed and read from, and never unpacked."""

import asyncio
import bisect
import hashlib
import io
import json
import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from skerry._archives import MAX_CONTEXT_FILES
from skerry.errors import InvalidArgumentError, quoted
from skerry.limits import MAX_PATH_LENGTH
from skerry_common.validation import check_size, check_text
from skerry_services.api.builds.limits import MAX_CONTEXT_NAMES_MIB, MAX_NESTING
from skerry_services.api.builds.uploading import Reader
from skerry_store import uploads
from skerry_store.database import Database

_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_PIECE_BYTES = 1 << 16


class Entry(NamedTuple):
    kind: str
    mode: int = 0o755
    mtime: int = 0
    size: int = 0
    offset: int = 0
    # A file's SHA-256, or a link's target.
    content: str = ""
    may_be_archive: bool = False


# By absolute path, with the context as the root.
Listing = Mapping[str, Entry]


async def listing_of(database: Database, reader: Reader) -> Listing:
    if stored := await uploads.read_listing(database, reader.upload.id):
        return {path: Entry(*entry) for path, entry in json.loads(stored).items()}
    listing = await asyncio.to_thread(list_tar, _File(reader, asyncio.get_running_loop()))
    await uploads.save_listing(database, reader.upload.id, json.dumps(listing).encode())
    return listing


def list_tar(file: io.RawIOBase | io.BytesIO) -> Listing:
    listing, name_bytes = {"/": Entry("folder")}, 0
    try:
        for path, entry in _entries(file, listing):
            while True:
                listing[path] = entry
                name_bytes += len(path) + (len(entry.content) if entry.kind == "link" else 0)
                check_size("the context", len(listing) - 1, MAX_CONTEXT_FILES, "files and folders")
                check_size("the context", name_bytes, MAX_CONTEXT_NAMES_MIB << 20, "bytes of names")
                path, entry = posixpath.dirname(path), Entry("folder", mtime=entry.mtime)
                if path in listing:
                    break
    except (tarfile.TarError, RecursionError, ValueError, OverflowError) as error:
        cause = quoted(str(error))
        raise InvalidArgumentError(
            f"the context is not a whole, uncompressed tar archive ({cause})"
        ) from None
    return listing


def select(listing: Listing, pattern: str) -> list[tuple[str, str]]:
    """What a source names: for each match its own name, and its path with links followed."""
    matches = [("", "/")]
    for part in filter(None, absolute(pattern).split("/")):
        folders = {path for _, path in matches}
        paths = {posixpath.join(folder, part) for folder in folders} & listing.keys()
        if has_wildcard(part):
            siblings = (path for path in listing if posixpath.dirname(path) in folders)
            glob = part.replace("[^", "[!")
            paths |= {path for path in siblings if fnmatchcase(posixpath.basename(path), glob)}
        matches = [
            (posixpath.basename(path), _followed(listing, path)) for path in sorted(paths - {"/"})
        ]
        if not matches:
            break
    return matches


def has_wildcard(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


def under(listing: Listing, paths: list[str], folder: str) -> list[tuple[str, Entry]]:
    """By their paths from there, each folder before what it holds. `paths` are all, in order."""
    stem = folder.rstrip("/")
    # "0" is the character after "/".
    inside = paths[bisect.bisect_right(paths, f"{stem}/") : bisect.bisect_left(paths, f"{stem}0")]
    return [(path[len(stem) + 1 :], listing[path]) for path in inside]


def absolute(path: str) -> str:
    """No `..` leads above the root."""
    return posixpath.normpath(f"/{path.lstrip('/')}")


def _followed(listing: Listing, path: str) -> str:
    """A link that leads to nothing in the context stays a link."""
    target = path
    for _ in range(MAX_NESTING):
        if target not in listing:
            break
        if listing[target].kind != "link":
            return target
        target = absolute(posixpath.join(posixpath.dirname(target), listing[target].content))
    return path


def _entries(file: io.RawIOBase | io.BytesIO, earlier: Listing) -> Iterator[tuple[str, Entry]]:
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", tarinfo=_Member) as archive:
        while member := archive.next():
            # Otherwise these grow with the archive.
            archive.members, archive.pax_headers = [], {}  # type: ignore[attr-defined]
            for name in (member.name, member.linkname):
                check_text("a path in the context", name, MAX_PATH_LENGTH)
            path = absolute(member.name)
            mode, mtime = member.mode & 0o7777, min(max(int(member.mtime), 0), 2**32)
            if path == "/":
                continue
            if member.isdir():
                yield path, Entry("folder", mode, mtime)
            elif member.issym():
                yield path, Entry("link", mode, mtime, content=member.linkname)
            elif member.islnk() and absolute(member.linkname) in earlier:
                yield path, earlier[absolute(member.linkname)]
            elif member.isreg() and not member.issparse() and member.size >= 0:
                content = _digest(file, member)
                yield path, Entry("file", mode, mtime, member.size, member.offset_data, *content)
            else:
                raise InvalidArgumentError(
                    f"{quoted(member.name)} in the context is no plain file, folder or link; "
                    "leave it out"
                )


def _digest(file: io.RawIOBase | io.BytesIO, member: tarfile.TarInfo) -> tuple[str, bool]:
    digest, left, head = hashlib.sha256(), member.size, b""
    file.seek(member.offset_data)
    while left:
        if not (piece := file.read(min(left, _PIECE_BYTES))):
            raise tarfile.ReadError("it is cut short")
        digest.update(piece)
        left, head = left - len(piece), head or piece
    return digest.hexdigest(), head.startswith(_ARCHIVES) or head[257:262] == b"ustar"


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        member = super().frombuf(buf, encoding, errors)
        # tarfile reads an extended header whole, at whatever size it claims.
        if not member.isreg() and not 0 <= member.size <= _PIECE_BYTES:
            raise tarfile.ReadError("a header is too long")
        return member


class _File(io.RawIOBase):
    """An upload as tarfile wants it, for use from another thread than the loop's."""

    def __init__(self, reader: Reader, loop: asyncio.AbstractEventLoop) -> None:
        self._reader = reader
        self._loop = loop
        self._offset = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = max(0, offset + (self._offset if whence else 0))
        return self._offset

    def read(self, size: int = -1) -> bytes:
        data = self._reader.peek(self._offset, size)
        if data is None:
            data = asyncio.run_coroutine_threadsafe(self._fetch(size), self._loop).result(60)
        self._offset += len(data)
        return data

    async def _fetch(self, size: int) -> bytes:
        return b"".join([piece async for piece in self._reader.read(self._offset, size)])
