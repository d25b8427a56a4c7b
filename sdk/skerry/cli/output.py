"""How the CLI shows things. Text that came from a user or a guest never drives the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Any

from skerry.errors import printable

EMULATION_NOTE = "emulated: about ten times slower than Firecracker, and not a security boundary"


def complain(problem: object) -> None:
    print(f"skerry: {printable(str(problem), 2000)}", file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=datetime.isoformat))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never wrapped or cut, so that they can be piped and copied."""
    cells = [[printable(str(cell), 2000) or "-" for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_log(
    past: Iterable[Any],
    coming: Iterable[Any] | None,
    describe: Callable[[Any], str],
    *,
    as_json: bool,
) -> None:
    """Follows `coming`, if given, until Ctrl-C. JSON is then one object a line, and not a list."""
    if as_json and coming is None:
        print_json([asdict(entry) for entry in past])
        return
    show = _as_json_line if as_json else describe
    for entry in past:
        print(show(entry), flush=coming is not None)
    if coming is not None:
        with suppress(KeyboardInterrupt):
            for entry in coming:
                print(show(entry), flush=True)


def describe_vmm(vmm: str) -> str:
    return f"qemu ({EMULATION_NOTE})" if vmm == "qemu" else vmm


def describe_size(mib: int) -> str:
    return f"{mib // 1024} GiB" if mib % 1024 == 0 else f"{mib} MiB"


def describe_seconds(seconds: float) -> str:
    """Nothing, for none."""
    rest, text = int(seconds), ""
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        text += f"{count}{unit}" if count else ""
    return text


def describe_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def _as_json_line(entry: Any) -> str:
    return json.dumps(asdict(entry), default=datetime.isoformat)
