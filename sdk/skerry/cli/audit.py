"""audit, and the list of refusals with which a failed `skerry run` ends."""

import json
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Any

import typer

from skerry import AuditRecord, Client, SkerryError
from skerry.cli import options
from skerry.cli.output import complain, print_json
from skerry.errors import printable

_MAX_EXPLAINED = 10

app = typer.Typer()


@app.command()
def audit(
    sandbox: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only this one's.")] = None,
    kinds: Annotated[
        list[str] | None, typer.Option("--kind", "-k", help="Such as call, deny or secret_use.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="Only for this name or address.")] = None,
    secret: Annotated[str | None, typer.Option(help="Only about this secret.")] = None,
    key: Annotated[str | None, typer.Option(metavar="ID", help="Only what this key did.")] = None,
    project: options.Project = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Such as 2h ago, or 2026-03-01 in UTC.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", help="How many, or 0 for all.")] = 100,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new ones.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what was done with keys and secrets, and what sandboxes reached or were refused."""
    log = Client().audit
    wanted: dict[str, Any] = {
        "sandbox": sandbox,
        "kinds": [kind for listed in kinds or () for kind in listed.split(",")],
        "host": host,
        "secret": secret,
        "key": key,
        "project": project,
        "since": options.parse_when("--since", since),
    }
    records = log.list(**wanted, limit=limit)
    if as_json and not follow:
        print_json([asdict(record) for record in records])
        return
    show = _as_json_line if as_json else describe
    for record in records:
        print(show(record), flush=follow)
    if follow:
        with suppress(KeyboardInterrupt):
            for record in log.follow(**wanted, after=records[-1].sequence if records else 0):
                print(show(record), flush=True)


def describe(record: AuditRecord) -> str:
    """What a guest chose has no space in it, so it cannot pass for another field."""
    target = f"{record.host}:{record.port}" if record.port else record.host
    chosen = (record.method, f"{target}{record.path}")
    named = {name: getattr(record, name) for name in ("secret", "rule", "key", "outcome")}
    words = (
        f"{record.time.astimezone():%Y-%m-%d %H:%M:%S}",
        f"{record.kind:<13}",
        record.sandbox,
        record.protocol,
        *(text.replace(" ", "%20") for text in chosen),
        *(f"{name}={json.dumps(value)}" for name, value in named.items() if value),
        f"x{record.count}" if record.count > 1 else "",
        f"({record.detail})" if record.detail else "",
    )
    return printable(" ".join(filter(None, words)), 4000)


def explain_refusals(sandbox_id: str) -> None:
    with suppress(SkerryError):
        # A lookup says less than the request that follows it, so the latest for each host is kept.
        refused = {
            each.host: each for each in Client().audit.list(sandbox=sandbox_id, kinds="deny")
        }
        for host, record in list(refused.items())[:_MAX_EXPLAINED]:
            port = f":{record.port}" if record.port not in (0, 80, 443) else ""
            advice = f"; try --allow {host}{port}" if record.detail == "no rule allows it" else ""
            complain(f"refused {host}{port}: {record.detail}{advice}")
        if len(refused) > _MAX_EXPLAINED:
            complain(f"more were refused; see `skerry audit {sandbox_id} --kind deny`")


def _as_json_line(record: AuditRecord) -> str:
    return json.dumps(asdict(record), default=datetime.isoformat)
