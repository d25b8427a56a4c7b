"""Starts a service as its own uid: `python -m skerry_stack.confine SPEC PROGRAM ARGUMENT...`."""

import json
import os
import signal
import stat
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from skerry_common import linux


@dataclass(frozen=True)
class Confinement:
    uid: int
    groups: list[int]
    # Folders that it must reach even if they lie in one that it cannot enter, such as /root.
    reveal: list[str]
    # What it is sent if the supervisor dies, so that no service is ever left without one.
    orphan_signal: int = signal.SIGTERM
    # A file to stand in for /etc/passwd, for a program that insists on having a name.
    passwd: str = ""

    def wrap(self, *argv: str | Path) -> list[str]:
        return [
            sys.executable,
            "-P",
            "-m",
            __spec__.name,
            json.dumps(asdict(self)),
            *map(str, argv),
        ]


def _barrier(path: Path) -> Path | None:
    """The outermost folder above `path` that another user cannot pass through."""
    closed = (each for each in reversed(path.parents) if each.exists())
    return next((each for each in closed if not each.stat().st_mode & stat.S_IXOTH), None)


def _rearrange_mounts(reveal: list[Path], passwd: str) -> None:
    """In a private mount namespace, swaps each barrier for a folder with only these in it."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SLAVE)
    if passwd:
        linux.mount(passwd, "/etc/passwd", flags=linux.MS_BIND)
    originals = {path: os.open(path, os.O_PATH) for path in sorted(reveal)}
    os.umask(0o022)
    for path, descriptor in originals.items():
        if barrier := _barrier(path):
            linux.mount("tmpfs", barrier, "tmpfs", options="mode=755,size=1m")
        if not path.exists():
            path.mkdir(parents=True)
            linux.mount(f"/proc/self/fd/{descriptor}", path, flags=linux.MS_BIND | linux.MS_REC)


def become(uid: int, groups: list[int]) -> None:
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)


def main() -> None:
    confinement, supervisor = Confinement(**json.loads(sys.argv[1])), os.getppid()
    if confinement.uid:
        reveal = [Path(path) for path in confinement.reveal]
        if confinement.passwd or any(map(_barrier, reveal)):
            _rearrange_mounts(reveal, confinement.passwd)
        become(confinement.uid, confinement.groups)
    # Changing uid clears this, so it comes after.
    linux.prctl(linux.PR_SET_PDEATHSIG, confinement.orphan_signal)
    if os.getppid() != supervisor:
        sys.exit("the supervisor has gone")
    os.umask(0o077)
    os.chdir("/")
    os.execv(sys.argv[2], sys.argv[2:])


if __name__ == "__main__":
    main()
