"""System calls that Python 3.11 does not wrap."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CLONE_NEWNS = 0x20000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
PR_SET_PDEATHSIG = 1
PR_SET_NO_NEW_PRIVS = 38
THREAD_NAMESPACE = "/proc/thread-self/ns/net"

_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_TUNSETOWNER = 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP | IFF_NO_PI | IFF_VNET_HDR

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def prctl(option: int, value: int) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    paths = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*paths, ctypes.c_ulong(flags), options.encode()), f"mount on {target}")


def unmount(target: Path) -> None:
    """Does nothing if `target` is not a mount point."""
    if _libc.umount2(bytes(target), _MNT_DETACH | _UMOUNT_NOFOLLOW) and ctypes.get_errno() not in (
        errno.EINVAL,
        errno.ENOENT,
    ):
        _check(-1, f"unmount of {target}")


@contextmanager
def in_namespace(namespace: Path | None) -> Iterator[None]:
    """Moves this thread into a network namespace, or into a new one, for the block.

    Sockets, taps and children made in the block stay there. The block must not await.
    """
    with open(THREAD_NAMESPACE, "rb", buffering=0) as origin:  # noqa: PTH123
        if namespace is None:
            unshare(CLONE_NEWNET)
        else:
            with namespace.open("rb", buffering=0) as target:
                _check(_libc.setns(target.fileno(), CLONE_NEWNET), "setns")
        try:
            yield
        finally:
            _check(_libc.setns(origin.fileno(), CLONE_NEWNET), "setns")


def open_tap(name: str, *, persistent: bool = False, owner: int | None = None) -> int:
    """Attaches to the tap of that name in this thread's namespace, and creates it if need be."""
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    try:
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_FLAGS))
        if persistent:
            fcntl.ioctl(descriptor, _TUNSETPERSIST, 1)
        if owner is not None:
            fcntl.ioctl(descriptor, _TUNSETOWNER, owner)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _check(result: int, action: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")
