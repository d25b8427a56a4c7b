"""What makes a restored copy of a snapshot a machine of its own."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_EXT4_IOC_RESIZE_FS = 0x40086610
_BLKGETSIZE64 = 0x80081272
_OWN_ADDRESS = b"127.0.1.1"
_WOKEN_AS = "/etc/.skerry-id"


def reseed(entropy: bytes) -> None:
    """The kernel reseeds after a restore by itself, but may lose the race to the first command."""
    descriptor = os.open("/dev/urandom", os.O_WRONLY)
    try:
        pool_info = struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy
        fcntl.ioctl(descriptor, _RNDADDENTROPY, pool_info)
        fcntl.ioctl(descriptor, _RNDRESEEDCRNG)
    finally:
        os.close(descriptor)


def set_hostname(hostname: str) -> None:
    """A sandbox that wakes as itself keeps its machine id, and any name that it gave itself."""
    name = hostname.encode()
    with suppress(OSError), open(_WOKEN_AS, "rb", buffering=0) as woken_as:  # noqa: PTH123
        if woken_as.read() == name:
            if socket.gethostname() == "(none)":
                socket.sethostname(hostname)
            return
    socket.sethostname(hostname)
    # An image may lack these files or have no room for them, and must wake all the same.
    with suppress(OSError):
        _overwrite("/etc/hostname", name + b"\n")
        _overwrite("/etc/machine-id", os.urandom(16).hex().encode() + b"\n")
        with open("/etc/hosts", "rb", buffering=0) as hosts:  # noqa: PTH123
            kept = [line for line in hosts.read().splitlines() if _OWN_ADDRESS not in line.split()]
        _overwrite("/etc/hosts", b"\n".join([*kept, _OWN_ADDRESS + b"\t" + name, b""]))
        _overwrite(_WOKEN_AS, name)


def disk_bytes() -> int:
    descriptor = os.open("/dev/vda", os.O_RDONLY)
    try:
        return int(struct.unpack("Q", fcntl.ioctl(descriptor, _BLKGETSIZE64, bytes(8)))[0])
    finally:
        os.close(descriptor)


def sectors_written() -> int:
    return sum(int(stat.read_bytes().split()[6]) for stat in Path("/sys/block").glob("vd*/stat"))


def grow_root(size_bytes: int) -> None:
    descriptor = os.open("/", os.O_RDONLY)
    try:
        blocks = size_bytes // os.fstatvfs(descriptor).f_bsize
        fcntl.ioctl(descriptor, _EXT4_IOC_RESIZE_FS, struct.pack("Q", blocks))
    finally:
        os.close(descriptor)


def _overwrite(path: str, content: bytes) -> None:
    """Writes in place: ext4 answers truncating to zero with disk I/O, which a create waits for."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.write(descriptor, content)
        if os.fstat(descriptor).st_size > len(content):
            os.ftruncate(descriptor, len(content))
    finally:
        os.close(descriptor)
