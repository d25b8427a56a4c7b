"""usage."""

import re
from contextlib import suppress
from dataclasses import asdict, astuple
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from skerry import Client
from skerry.cli import options
from skerry.cli.output import print_json, print_table
from skerry.errors import InvalidArgumentError, quoted

app = typer.Typer()

_COLUMNS = ("PROJECT", "SANDBOX-HOURS", "VCPU-HOURS", "MEMORY-GIB-HOURS", "STORAGE-GIB-HOURS")


@app.command()
def usage(
    since: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="Such as 2026-03-01, or 7d ago. [default: this month]"),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="The end, left out. [default: now]")
    ] = None,
    project: options.Project = None,
    as_json: options.Json = False,
) -> None:
    """Show resource hours by project. A date or a time with no zone is in UTC."""
    found = Client().projects.usage(
        since=parse_when("--since", since), until=parse_when("--until", until), project=project
    )
    if as_json:
        print_json([asdict(each) for each in found])
    else:
        rows = ([each.project, *(f"{hours:.3f}" for hours in astuple(each)[2:])] for each in found)
        print_table([_COLUMNS, *rows])


def parse_when(option: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    spelt = text.strip().upper().removesuffix("AGO").strip()
    with suppress(ValueError, OverflowError, InvalidArgumentError):
        if spelt[-1:] in ("S", "M", "H", "D"):
            return datetime.now(UTC) - timedelta(seconds=options.parse_duration(option, spelt) or 0)
        time = datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d)$", r"\1-01", spelt))
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    raise InvalidArgumentError(
        f"{option} cannot be {quoted(text)}; give a time like 2026-03, 2026-03-01T12:00 or 7d"
    )
