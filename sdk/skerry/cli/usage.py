"""usage."""

from dataclasses import asdict, astuple
from typing import Annotated

import typer

from skerry import Client
from skerry.cli import options
from skerry.cli.output import print_json, print_table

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
        since=options.parse_when("--since", since),
        until=options.parse_when("--until", until),
        project=project,
    )
    if as_json:
        print_json([asdict(each) for each in found])
    else:
        rows = ([each.project, *(f"{hours:.3f}" for hours in astuple(each)[2:])] for each in found)
        print_table([_COLUMNS, *rows])
