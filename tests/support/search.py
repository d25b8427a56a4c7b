"""Looks for a text in a sparse file, or in all of a process's memory. It also runs as a program."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

_STEP = 8 << 20


def holds(path, text):
    with Path(path).open("rb", buffering=0) as file:
        return any(_within(file, *extent, text.encode()) for extent in _extents(file))


def memory_holds(pid, text):
    maps = re.findall(r"^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as file:
        return any(_within(file, int(a, 16), int(b, 16), text.encode()) for a, b in maps)


def _extents(file):
    end = 0
    with suppress(OSError):
        while True:
            start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            yield start, end


def _within(file, start, end, needle):
    with suppress(OSError):
        for position in range(start, end, _STEP):
            if needle in os.pread(
                file.fileno(), min(_STEP + len(needle), end - position), position
            ):
                return True
    return False


if __name__ == "__main__":
    text, pid, disk = sys.argv[1:]
    print("memory" * memory_holds(pid, text), "disk" * holds(disk, text))
