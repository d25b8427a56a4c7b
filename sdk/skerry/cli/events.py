"""events."""

import typer

from skerry import Client
from skerry.cli import options
from skerry.cli.output import describe_seconds, describe_time, print_log
from skerry.errors import printable
from skerry.events import Event

app = typer.Typer()


@app.command()
def events(
    sandbox: options.OnlySandbox = None,
    limit: options.Limit = 100,
    follow: options.Follow = False,
    as_json: options.Json = False,
) -> None:
    """Show each change of a sandbox's state, and each checkpoint taken or deleted."""
    log = Client().events
    # Asked first, so that what happens while the list is fetched is not missed.
    latest = log.list(limit=1) if follow else []
    past = log.list(sandbox=sandbox, limit=limit)
    after = max((event.sequence for event in (*latest, *past)), default=None)
    coming = log.follow(sandbox=sandbox, after=after) if follow else None
    print_log(past, coming, _describe, as_json=as_json)


def _describe(event: Event) -> str:
    words = (
        describe_time(event.time),
        event.sandbox,
        event.state or event.kind,
        event.checkpoint,
        f"age={describe_seconds(max(event.age_seconds, 1))}" if event.age_seconds else "",
        f"name={event.name}" if event.name else "",
        f"({event.failure})" if event.failure else "",
    )
    return printable(" ".join(filter(None, words)), 4000)
