"""events."""

import json
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from skerry import Client
from skerry.cli import options
from skerry.cli.output import describe_seconds, print_json
from skerry.errors import printable
from skerry.events import Event

app = typer.Typer()


@app.command()
def events(
    sandbox: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only this one's.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", help="How many, or 0 for all.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new ones.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show each change of a sandbox's state, and each checkpoint taken or deleted."""
    log = Client().events
    # Asked first, so that what happens while the list is fetched is not missed.
    latest = log.list(limit=1) if follow else []
    past = log.list(sandbox=sandbox, limit=limit)
    if as_json and not follow:
        print_json([asdict(event) for event in past])
        return
    show = _as_json_line if as_json else _describe
    for event in past:
        print(show(event), flush=follow)
    if follow:
        after = max((event.sequence for event in (*latest, *past)), default=None)
        with suppress(KeyboardInterrupt):
            for event in log.follow(sandbox=sandbox, after=after):
                print(show(event), flush=True)


def _describe(event: Event) -> str:
    words = (
        f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}",
        event.sandbox,
        event.state or event.kind,
        event.checkpoint,
        f"age={describe_seconds(max(event.age_seconds, 1))}" if event.age_seconds else "",
        f"name={event.name}" if event.name else "",
        f"({event.failure})" if event.failure else "",
    )
    return printable(" ".join(filter(None, words)), 4000)


def _as_json_line(event: Event) -> str:
    return json.dumps(asdict(event), default=datetime.isoformat)
