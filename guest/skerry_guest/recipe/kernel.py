"""Takes the ELF kernel, which both VMMs boot, out of a distribution's compressed `vmlinuz`."""

import struct
import subprocess

from skerry_guest.recipe.builder import BuildError

_TOOL_BY_MAGIC = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"\x1f\x8b": "gzip"}


def unpack(vmlinuz: bytes) -> bytes:
    # The offsets are those of the x86 boot protocol's setup header.
    if vmlinuz[0x202:0x206] != b"HdrS":
        raise BuildError("the guest kernel is not an x86 bzImage; check the guest_kernel setting")
    offset, length = struct.unpack_from("<II", vmlinuz, 0x248)
    start = (vmlinuz[0x1F1] + 1) * 512 + offset
    payload = vmlinuz[start : start + length]
    for magic, tool in _TOOL_BY_MAGIC.items():
        if payload.startswith(magic):
            # The kernel's build appends the unpacked size, except where gzip already ends with it.
            stream = payload if tool == "gzip" else payload[:-4]
            return subprocess.run(
                [tool, "-dc"], input=stream, capture_output=True, check=True
            ).stdout
    raise BuildError("the guest kernel is not compressed with zstd, xz or gzip; use one that is")
