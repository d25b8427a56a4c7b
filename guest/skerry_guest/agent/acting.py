"""Acting as a user in one thread, and saying why the kernel refused."""

import ctypes
import errno
import os
import struct

from skerry_guest.agent.accounts import Account
from skerry_guest.protocol import Refusal

_LIBC = ctypes.CDLL(None, use_errno=True)
# On x86_64. libc's own functions would change every thread.
_SETGROUPS, _SETRESUID, _SETRESGID, _CAPSET = 116, 117, 119, 126
_CLONE_FS = 0x200
_CAPABILITIES_VERSION = 0x20080522
# CAP_CHOWN, CAP_DAC_OVERRIDE and CAP_FOWNER.
_OVER_FILES = 0b1011
_DENIED = ("FILE_ACCESS_DENIED", "is closed to this user; name another user, or change its mode")
_FULL = ("SANDBOX_DISK_FULL", "does not fit on its disk; remove files, or grow the disk")
_EXPLANATIONS = {
    errno.ENOENT: ("FILE_NOT_FOUND", "does not exist in the sandbox"),
    errno.EEXIST: ("FILE_EXISTS", "already exists; remove it, or name another path"),
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
    errno.EROFS: ("FILE_ACCESS_DENIED", "is on a read-only filesystem"),
    errno.ENOTDIR: ("NOT_A_FOLDER", "is not a folder, or lies below something that is not"),
    errno.EISDIR: ("NOT_A_FILE", "is a folder; name a file"),
    errno.ENOTEMPTY: ("FOLDER_NOT_EMPTY", "is a folder that is not empty; remove it recursively"),
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.ENAMETOOLONG: ("OUT_OF_LIMITS", "passes 255 bytes in a name, or 4095 in all"),
}


def call_libc(function: str, *arguments: int | bytes | ctypes.c_ulong) -> int:
    result: int = getattr(_LIBC, function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def confine(root: str) -> None:
    """For the rest of the thread's life. It must import no module, which could be anyone's."""
    import shutil  # noqa: F401

    call_libc("unshare", _CLONE_FS)
    os.chroot(root)
    os.chdir("/")


def become(account: Account) -> None:
    """For the rest of the thread's life. Its real uid stays 0, so the user cannot signal it."""
    if (account.uid, account.gid) != (os.geteuid(), os.getegid()):
        groups = b"".join(gid.to_bytes(4, "little") for gid in account.groups)
        call_libc("syscall", _SETGROUPS, len(account.groups), groups)
        call_libc("syscall", _SETRESGID, -1, account.gid, -1)
        call_libc("syscall", _SETRESUID, -1, account.uid, -1)


def override_permissions() -> None:
    """Gives the thread back root's power over files. What it makes is still the user's."""
    if os.geteuid():
        this_thread = struct.pack("Ii", _CAPABILITIES_VERSION, 0)
        call_libc("syscall", _CAPSET, this_thread, struct.pack("II16x", _OVER_FILES, _OVER_FILES))


def explain(error: Exception, path: str) -> Refusal:
    """`path` is blamed for an error that names none."""
    if isinstance(error, Refusal):
        return error
    if not isinstance(error, OSError):
        cause = f"{type(error).__name__}: {error}"[:300]
        return Refusal("GUEST_ERROR", f"the sandbox could not do this ({cause})")
    other = ("GUEST_ERROR", f"cannot be used ({error.strerror or type(error).__name__})")
    reason, fault = _EXPLANATIONS.get(error.errno or 0, other)
    return refuse(reason, error.filename if isinstance(error.filename, str) else path, fault)


def refuse(reason: str, path: str, fault: str) -> Refusal:
    shown = path if len(path) <= 200 else f"{path[:60]}...{path[-137:]}"
    return Refusal(reason, f"{shown!r} {fault}")
