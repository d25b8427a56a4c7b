"""Describing, listing, making, moving and removing what folders hold."""

import errno
import heapq
import os
import stat
from contextlib import suppress
from pathlib import Path

from skerry_guest.agent import attributes, contents
from skerry_guest.agent.acting import refuse
from skerry_guest.protocol import Frame, Header, Refusal
from skerry_guest.stepping import Batch

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "symlink"}
_MAX_NAMES_BYTES = 1 << 20
_MAX_PATH_LENGTH = 4096


def outline(path: str | Path, status: os.stat_result) -> Header:
    return {
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "mode": stat.S_IMODE(status.st_mode),
        "modified_ns": status.st_mtime_ns,
        "target": _target(Path(path)) if stat.S_ISLNK(status.st_mode) else "",
    }


class Describer:
    def __init__(self) -> None:
        self._users, self._groups = _names("/etc/passwd"), _names("/etc/group")

    def __call__(self, path: Path, status: os.stat_result) -> Header:
        uid, gid = str(status.st_uid), str(status.st_gid)
        return {
            **outline(path, status),
            "path": str(path),
            "size": status.st_size,
            "owner": self._users.get(uid, uid),
            "group": self._groups.get(gid, gid),
            "uid": status.st_uid,
            "gid": status.st_gid,
            "accessed_ns": status.st_atime_ns,
            "changed_ns": status.st_ctime_ns,
            **(
                _resolve(path)
                if stat.S_ISLNK(status.st_mode)
                else {"attributes": attributes.read(path)}
            ),
        }


def describe(path: Path, follow_links: bool = False) -> Frame:
    return Frame({"file": Describer()(path, path.stat(follow_symlinks=follow_links))})


def list_page(path: Path, after: str, count: int) -> Frame:
    """Holds only a page of names, however large the folder is."""
    describer, page, listed = Describer(), Batch(), 0
    # Names may vanish meanwhile, and the node takes no empty page but the last.
    while True:
        floor = os.fsencode(after)
        with contents.blaming(path), os.scandir(bytes(path)) as found:
            names = heapq.nsmallest(count + 1, (each.name for each in found if each.name > floor))
        for name in map(os.fsdecode, names):
            if listed == count or page.is_full:
                return page.frame(after=after)
            with suppress(FileNotFoundError):
                page.add(describer(path / name, (path / name).lstat()))
                listed += 1
            after = name
        if len(names) <= count:
            return page.frame(after="")


def make_folder(path: Path, mode: int | None, allow_existing: bool) -> Frame:
    if not (allow_existing and path.is_dir()):
        path.mkdir(0o755 if mode is None else mode, parents=True, exist_ok=allow_existing)
        if mode is not None:
            path.chmod(mode)
    return describe(path, follow_links=True)


def move(path: Path, destination: Path) -> Frame:
    status = path.lstat()
    if path in destination.parents:
        raise refuse("INVALID_ARGUMENT", str(path), "cannot be moved into itself")
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.rename(destination)
    except OSError as error:
        if error.errno == errno.EXDEV:
            _move_across(path, status, destination)
        elif error.errno in (errno.EISDIR, errno.ENOTEMPTY, errno.ENOTDIR):
            raise FileExistsError(errno.EEXIST, "", str(destination)) from None
        else:
            raise
    return describe(destination)


def update(path: Path, mode: int | None, uid: int | None, gid: int | None) -> Frame:
    if (uid, gid) != (None, None):
        os.chown(path, -1 if uid is None else uid, -1 if gid is None else gid)
    # After the owner, a change of which clears the setuid bit.
    if mode is not None:
        path.chmod(mode)
    return describe(path, follow_links=True)


def remove(path: Path, recursive: bool, allow_missing: bool) -> Frame:
    if path.name in ("", ".."):
        raise refuse("INVALID_ARGUMENT", str(path), "cannot be removed; name what is in it")
    try:
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
        elif recursive:
            # It brings three compression libraries with it.
            import shutil

            shutil.rmtree(path)
        else:
            path.rmdir()
    except FileNotFoundError:
        if not allow_missing:
            raise
    return Frame({})


def _move_across(path: Path, status: os.stat_result, destination: Path) -> None:
    """The copy is whole, and in its place, before the original is touched."""
    import shutil

    def copy(source: str | Path, target: str | Path) -> None:
        found = Path(source).lstat()
        if not stat.S_ISLNK(found.st_mode):
            contents.check_regular(source, found)
        shutil.copy2(source, target, follow_symlinks=False)

    draft = contents.draft_name(destination.parent, is_new=not os.path.lexists(destination))
    try:
        with contents.blaming(destination):
            if stat.S_ISDIR(status.st_mode):
                shutil.copytree(path, draft, symlinks=True, copy_function=copy)
            else:
                copy(path, draft)
            for each in (draft, *(draft.rglob("*") if stat.S_ISDIR(status.st_mode) else ())):
                original = (path / each.relative_to(draft)).lstat()
                # This clears the setuid and setgid bits. They stay so, since by now a folder's
                # owner could have put a file of their own in the copy's place.
                with suppress(PermissionError):
                    os.lchown(each, original.st_uid, original.st_gid)
            draft.rename(destination)
    finally:
        remove(draft, recursive=True, allow_missing=True)
    remove(path, recursive=True, allow_missing=False)


def _resolve(link: Path) -> Header:
    found: Header = {}
    with suppress(OSError):
        if len(resolved := os.path.realpath(link)) < _MAX_PATH_LENGTH:
            found["resolved_path"] = resolved
        found["resolved_type"] = _TYPES.get(stat.S_IFMT(link.stat().st_mode), "other")
    return found


def _target(link: Path) -> str:
    """Some links in /proc can be seen and not read. A `Path` would tidy what the link holds."""
    try:
        return os.readlink(link)  # noqa: PTH115
    except OSError:
        return ""


def _names(table: str) -> dict[str, str]:
    try:
        with contents.reading(table) as (descriptor, _):
            lines = os.read(descriptor, _MAX_NAMES_BYTES).decode(errors="replace").splitlines()
    except (OSError, Refusal):
        lines = []
    rows = (line.split(":") for line in reversed(lines))
    return {"0": "root"} | {row[2]: row[0][:255] for row in rows if len(row) > 2}
