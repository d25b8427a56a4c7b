"""Paths in messages. A byte that is not UTF-8 is a lone surrogate in Python, as in `os.listdir`,
and in a message is a NUL and two hex digits.
"""

import os
import re

from skerry.errors import InvalidArgumentError, quoted

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_SURROGATE = re.compile("[\udc80-\udcff]")
_ESCAPE = re.compile("\0([89a-f][0-9a-f])")


def to_wire(path: AnyPath) -> str:
    try:
        name = os.fspath(path)
        raw = name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
    except (TypeError, UnicodeError):
        raise InvalidArgumentError(f"{quoted(str(path))} is not a path") from None
    text = _checked(raw.decode(errors="surrogateescape"))
    return _SURROGATE.sub(lambda match: f"\0{ord(match[0]) - 0xDC00:02x}", text)


def from_wire(text: str) -> str:
    return _checked(_ESCAPE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), text))


def name_of(path: str) -> str:
    """The last part of a path. One such as `.` or `/` does not say what its folder is called."""
    name = path.rstrip("/").rpartition("/")[2]
    return "" if name in (".", "..") or path.rstrip("/") == "~" else name


def _checked(path: str) -> str:
    if "\0" in path:
        raise InvalidArgumentError(f"the path {quoted(path)} holds a NUL character; remove it")
    return path
