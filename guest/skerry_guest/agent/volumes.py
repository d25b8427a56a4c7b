"""Mounts a volume, which the node has put in one of the spare drives."""

import asyncio
import ctypes
from contextlib import suppress
from pathlib import Path

from skerry_guest.agent.acting import call_libc
from skerry_guest.protocol import Call, Connection, Frame, Refusal

_MS_RDONLY, _MS_NOATIME = 1, 1024
# The root disk and the tools drive come first.
_DRIVES = "cdef"


async def _mount(request: Frame, connection: Connection) -> None:
    asked = request.header
    drive, path = f"vd{_DRIVES[asked['slot']]}", Path(asked["path"])
    # The kernel learns of the new size by an interrupt, a moment after the VMM does.
    while int(Path(f"/sys/block/{drive}/size").read_text()) * 512 != asked["size_bytes"]:
        await asyncio.sleep(0.002)
    if not Path("/sys/fs/ext4", drive).exists():
        try:
            _attach(f"/dev/{drive}", path, "ext4", asked["read_only"], b"noinit_itable")
        except OSError as error:
            # Otherwise programs would write to the root disk, and take that for the volume.
            with suppress(OSError):
                _attach("none", path, "tmpfs", read_only=True)
            raise Refusal(
                "MOUNT_FAILED",
                f"the volume cannot be mounted at {str(path)!r} ({error.strerror}); choose another "
                "path, or another volume if this one is damaged",
            ) from None
        if asked["is_blank"] and not asked["read_only"]:
            # Any user can write there, and programs that want an empty folder find one.
            path.chmod(0o1777)
            (path / "lost+found").rmdir()
    await connection.send({})


def _attach(device: str, path: Path, kind: str, read_only: bool, options: bytes = b"") -> None:
    path.mkdir(parents=True, exist_ok=True)
    flags = ctypes.c_ulong(_MS_NOATIME | (_MS_RDONLY if read_only else 0))
    call_libc("mount", device.encode(), bytes(path), kind.encode(), flags, options)


CALLS: dict[str, Call] = {"mount": _mount}
