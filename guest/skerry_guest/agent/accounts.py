"""Looks users up in the template's own files. libc would load the template's NSS modules."""

from dataclasses import dataclass, replace
from pathlib import Path

from skerry_guest.protocol import Refusal

_MAX_ID = 2**32 - 2


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = "/"
    shell: str = "/bin/sh"


def find(user: str, etc: Path = Path("/etc")) -> Account:
    """Takes `user` or `user:group`. As in a Dockerfile, a group that is named is the only one."""
    user, _, group = user.partition(":")
    account = _find_user(user or "root", etc)
    return replace(account, gid=_find_group(group, etc), groups=()) if group else account


def from_home(home: str, path: str) -> str:
    """With the home in place of a first `~`."""
    return home.rstrip("/") + (path[1:] or "/") if path.split("/")[0] == "~" else path


def _find_user(user: str, etc: Path) -> Account:
    """Takes a name or a number. Root and numbers need no entry, as an image may have no passwd."""
    for name, _, uid, gid, _, home, shell in _table(etc / "passwd", columns=7):
        if user in (name, uid) and _is_id(uid) and _is_id(gid):
            groups = () if uid == "0" else _groups_of(name, etc)
            return Account(name, int(uid), int(gid), groups, home or "/", shell or "/bin/sh")
    if user == "root":
        return Account("root", 0, 0, home="/root")
    if _is_id(user):
        # As in Docker. Images that run as a bare uid open their folders to group 0.
        return Account(user, int(user), 0)
    raise Refusal(
        "USER_NOT_FOUND",
        f"user {user!r} is not in the sandbox's /etc/passwd; name one that is, or give a uid",
    )


def _find_group(group: str, etc: Path) -> int:
    if _is_id(group):
        return int(group)
    for name, _, gid, _ in _table(etc / "group", columns=4):
        if name == group and _is_id(gid):
            return int(gid)
    if group == "root":
        return 0
    raise Refusal(
        "USER_NOT_FOUND",
        f"group {group!r} is not in the sandbox's /etc/group; name one that is, or give a gid",
    )


def _groups_of(name: str, etc: Path) -> tuple[int, ...]:
    return tuple(
        int(gid)
        for _, _, gid, members in _table(etc / "group", columns=4)
        if name in members.split(",") and _is_id(gid)
    )


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and int(text) <= _MAX_ID


def _table(path: Path, columns: int) -> list[list[str]]:
    try:
        text = path.read_bytes().decode(errors="replace")
    except OSError:
        return []
    rows = (line.split(":") for line in text.splitlines())
    return [row for row in rows if len(row) == columns]
