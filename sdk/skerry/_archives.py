"""A folder as a stream of tar, which is the same each time while the folder is."""

import os
import posixpath
import re
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from skerry.errors import AbortedError, InvalidArgumentError, quoted

MAX_UPLOAD_GIB = 8
MAX_CONTEXT_FILES = 100_000
_CHUNK_BYTES = 1 << 20
_TOKEN = re.compile(r"\*\*/?|\[\^?(?:\\.|[^\]\\])+\]|\\?.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class Ignore:
    """The rules of a `.dockerignore`. Unlike git's, each begins at the top, and the last wins."""

    def __init__(self, text: str = "") -> None:
        self._rules: list[tuple[re.Pattern[str], bool]] = []
        self._exceptions: list[str] = []
        for number, line in enumerate(text.splitlines(), start=1):
            if not line.strip() or line.startswith("#"):
                continue
            ignores = not line.strip().startswith("!")
            pattern = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
            regex = "".join(
                _WILDCARDS.get(token)
                or (token if token[0] == "[" and token[1:] else re.escape(token[-1]))
                for token in _TOKEN.findall(pattern)
            )
            try:
                self._rules.append((re.compile(f"{regex}(?:/.*)?", re.DOTALL), ignores))
            except re.error as error:
                raise InvalidArgumentError(
                    f"line {number} of .dockerignore is not a pattern ({error.msg})"
                ) from None
            if not ignores:
                self._exceptions.append(re.split(r"[*?\[\\]", pattern)[0])

    def covers(self, path: str) -> bool:
        return next((ignores for rule, ignores in self._rules[::-1] if rule.fullmatch(path)), False)

    def may_spare_some_of(self, folder: str) -> bool:
        inside = f"{folder}/"
        return any(each.startswith(inside) or inside.startswith(each) for each in self._exceptions)


def too_large() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"an upload can have {MAX_UPLOAD_GIB} GiB; leave files out with .dockerignore, or put the "
        "image in a registry",
        "OUT_OF_LIMITS",
    )


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_CHUNK_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"line {line} of {path} is not UTF-8; save it as that") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None


def chunks(path: Path, ignore: Ignore) -> Iterator[bytes]:
    """A file as it is, or a folder as an archive."""
    pending = bytearray()
    try:
        size = path.stat().st_size
        if size > MAX_UPLOAD_GIB << 30:
            raise too_large()
        for piece in _as_tar(path, ignore) if path.is_dir() else _content(path, size):
            pending += piece
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {error.filename}: {error.strerror}") from None
    yield bytes(pending)


def _as_tar(folder: Path, ignore: Ignore) -> Iterator[bytes]:
    for member in _members(folder, ignore):
        yield member.tobuf(tarfile.GNU_FORMAT, "utf-8")
        if member.isreg():
            yield from _content(folder / member.name, member.size)
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _members(folder: Path, ignore: Ignore) -> list[tarfile.TarInfo]:
    """All are listed before any is read, so that too many or too much is refused at once."""
    members, size, waiting = [], 0, [""]
    while waiting:
        parent = waiting.pop()
        for entry in sorted(os.scandir(folder / parent), key=lambda entry: entry.name):
            member = tarfile.TarInfo(posixpath.join(parent, entry.name))
            is_ignored, is_folder = ignore.covers(member.name), entry.is_dir(follow_symlinks=False)
            if is_folder and (not is_ignored or ignore.may_spare_some_of(member.name)):
                waiting.append(member.name)
            if is_ignored:
                continue
            status = entry.stat(follow_symlinks=False)
            member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
            if is_folder:
                member.type = tarfile.DIRTYPE
            elif entry.is_symlink():
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(entry)  # noqa: PTH115
            elif entry.is_file():
                member.size = status.st_size
            else:
                continue
            members.append(member)
            if (size := size + member.size) > MAX_UPLOAD_GIB << 30:
                raise too_large()
            if len(members) > MAX_CONTEXT_FILES:
                raise InvalidArgumentError(
                    f"{folder} has over {MAX_CONTEXT_FILES} files and folders, which is the limit; "
                    "leave some out with .dockerignore",
                    "OUT_OF_LIMITS",
                )
    return members


def _content(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while size:
            if not (piece := file.read(min(size, _CHUNK_BYTES))):
                raise AbortedError(f"{quoted(str(path))} shrank while it was read; try again")
            size -= len(piece)
            yield piece
