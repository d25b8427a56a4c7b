"""A file's extended attributes: those of the user's namespace that are text."""

import os
from contextlib import suppress
from pathlib import Path

from skerry_guest.stepping import MAX_ATTRIBUTES_BYTES

_PREFIX = "user."


def read(path: Path) -> dict[str, str]:
    found, room = {}, MAX_ATTRIBUTES_BYTES
    with suppress(OSError):
        for name in os.listxattr(path):
            if name.startswith(_PREFIX):
                with suppress(UnicodeError):
                    key, value = name.removeprefix(_PREFIX), os.getxattr(path, name)
                    if (size := len(key.encode()) + len(value)) <= room:
                        found[key] = value.decode()
                        room -= size
    return found


def write(descriptor: int, attributes: dict[str, str]) -> None:
    for name, value in attributes.items():
        os.setxattr(descriptor, _PREFIX + name, value.encode())
