"""Watches of folders, by inotify. The kernel queues what the node has not asked for yet."""

import errno
import os
import re
import select
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from skerry_guest.agent.acting import call_libc, refuse
from skerry_guest.agent.contents import DRAFT_NAME
from skerry_guest.agent.jobs import Steps
from skerry_guest.protocol import Header
from skerry_guest.stepping import Batch

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _UNMOUNT, _OVERFLOW, _IGNORED = 0x400, 0x800, 0x2000, 0x4000, 0x8000
_ONLY_FOLDER, _DONT_FOLLOW, _NOT_UNLINKED, _IS_FOLDER = 1 << 24, 1 << 25, 1 << 26, 1 << 30
_KINDS = {
    _MODIFY: "written",
    _ATTRIB: "attributes",
    _MOVED_FROM: "removed",
    _MOVED_TO: "created",
    _CREATE: "created",
    _DELETE: "removed",
}
_GONE = _DELETE_SELF | _MOVE_SELF | _UNMOUNT
_MASK = sum(_KINDS) | _GONE | _ONLY_FOLDER | _NOT_UNLINKED
_EVENT = struct.Struct("iIII")
# How the kernel names a file that has no name yet.
_NAMELESS = re.compile(r"#\d+")
_STEP_BYTES = 64 << 10
# A watch that was abandoned ends within this time.
WAIT_MILLISECONDS = 2000
# For the second half of a move.
_PAIR_MILLISECONDS = 50


def watch(top: Path, recursive: bool) -> Steps:
    with closing(Watcher(top, recursive)) as watcher:
        yield Batch().frame()
        while True:
            batch = Batch(_STEP_BYTES)
            for event in watcher.events(WAIT_MILLISECONDS):
                if batch.is_full:
                    yield batch.frame()
                    batch = Batch(_STEP_BYTES)
                batch.add(event)
            if watcher.is_over:
                return batch.frame()
            yield batch.frame()


class Watcher:
    def __init__(self, top: Path, recursive: bool) -> None:
        try:
            self._descriptor = call_libc("inotify_init1", os.O_CLOEXEC)
        except OSError:
            fault = "cannot be watched; raise fs.inotify.max_user_instances"
            raise refuse("TOO_MANY_WATCHES", str(top), fault) from None
        self.is_over = False
        self._top = top
        self._recursive = recursive
        self._folders: dict[int, Path] = {}
        try:
            self._top_id = self._add(top, 0)
            self._real_top = top.resolve()
            self._top_status = self._real_top.stat()
            self._cover(top)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._descriptor)

    def has_news(self, milliseconds: int) -> bool:
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(milliseconds))

    def events(self, wait_milliseconds: int) -> Iterator[Header]:
        records = self._read(wait_milliseconds)
        if not records and self._is_top_gone():
            # The kernel says nothing for as long as a process has the folder open, or works in it.
            records = self._read(0) or [(self._top_id, _DELETE_SELF, 0, "")]
        if records and records[-1][1] & _MOVED_FROM:
            records += self._read(_PAIR_MILLISECONDS)
        arrivals = {cookie for _, mask, cookie, _ in records if mask & _MOVED_TO}
        departures: dict[int, Path] = {}
        for id, mask, cookie, name in records:
            if mask & _OVERFLOW:
                # Folders may have been made or moved unseen.
                self._cover(self._top)
                yield event_of("overflow", self._top, True)
            elif id == self._top_id and mask & _GONE:
                self.is_over = True
                yield event_of("removed", self._top, True)
                return
            elif mask & _IGNORED:
                self._folders.pop(id, None)
            elif name and id in self._folders:
                path = self._folders[id] / name
                if mask & _MOVED_FROM and cookie in arrivals:
                    departures[cookie] = path
                elif not _is_draft(path):
                    yield from self._translate(mask, path, departures.pop(cookie, None))

    def _is_top_gone(self) -> bool:
        try:
            return not os.path.samestat(self._real_top.stat(), self._top_status)
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR)

    def _translate(self, mask: int, path: Path, old: Path | None) -> Iterator[Header]:
        is_folder = bool(mask & _IS_FOLDER)
        if old is None:
            yield from (
                event_of(kind, path, is_folder) for bit, kind in _KINDS.items() if mask & bit
            )
        elif draft := DRAFT_NAME.fullmatch(old.name):
            # All that was done to the draft, which was given its mode and owner too.
            for kind in ("created", "attributes", "written") if draft[1] == "new" else ("written",):
                yield event_of(kind, path, is_folder)
        else:
            yield {**event_of("moved", path, is_folder), "old_path": str(old)}
        if not (is_folder and self._recursive):
            return
        if mask & _MOVED_FROM:
            for id in self._below(path):
                del self._folders[id]
                self._remove(id)
        elif old and (moved := self._below(old)):
            for id in moved:
                self._folders[id] = path / self._folders[id].relative_to(old)
        elif mask & (_CREATE | _MOVED_TO):
            # What was put in it before its watch began would otherwise be missed.
            for found, found_folder in self._descend(path):
                yield event_of("created", found, found_folder)

    def _below(self, folder: Path) -> list[int]:
        prefix = f"{folder}/"
        return [id for id, path in self._folders.items() if f"{path}/".startswith(prefix)]

    def _cover(self, folder: Path) -> None:
        if self._recursive:
            for _ in self._descend(folder):
                pass

    def _descend(self, top: Path) -> Iterator[tuple[Path, bool]]:
        """Watches each folder before it lists it, and yields all that it finds."""
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            try:
                if folder != self._top:
                    self._add(folder, _DONT_FOLLOW)
                with os.scandir(folder) as found:
                    for entry in found:
                        if is_folder := entry.is_dir(follow_symlinks=False):
                            waiting.append(folder / entry.name)
                        yield folder / entry.name, is_folder
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue

    def _add(self, folder: Path, flags: int) -> int:
        try:
            id = call_libc("inotify_add_watch", self._descriptor, bytes(folder), _MASK | flags)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                fault = "has too many folders to watch; raise fs.inotify.max_user_watches"
                raise refuse("TOO_MANY_WATCHES", str(self._top), fault) from None
            raise OSError(error.errno, error.strerror, str(folder)) from None
        self._folders[id] = folder
        return id

    def _remove(self, id: int) -> None:
        try:
            call_libc("inotify_rm_watch", self._descriptor, id)
        except OSError:
            return  # The folder has been removed, and its watch with it.

    def _read(self, milliseconds: int) -> list[tuple[int, int, int, str]]:
        data = os.read(self._descriptor, 32 << 10) if self.has_news(milliseconds) else b""
        records, end = [], 0
        while end < len(data):
            id, mask, cookie, length = _EVENT.unpack_from(data, end)
            end += _EVENT.size + length
            records.append((id, mask, cookie, os.fsdecode(data[end - length : end].rstrip(b"\0"))))
        return records


def _is_draft(path: Path) -> bool:
    if _NAMELESS.fullmatch(path.name):
        return not os.path.lexists(path)
    return DRAFT_NAME.fullmatch(path.name) is not None


def event_of(kind: str, path: Path, is_folder: bool) -> Header:
    return {"kind": kind, "path": str(path), "is_folder": is_folder}
