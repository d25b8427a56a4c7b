"""audit, and the list of refusals with which a failed `skerry run` ends."""

import json
from contextlib import suppress
from typing import Annotated, Any

import typer

from skerry import AuditRecord, Client, SkerryError
from skerry.cli import options
from skerry.cli.output import complain, describe_time, print_log
from skerry.errors import printable

_MAX_EXPLAINED = 10

app = typer.Typer()


@app.command()
def audit(
    sandbox: options.OnlySandbox = None,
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
    limit: options.Limit = 100,
    follow: options.Follow = False,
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
    past = log.list(**wanted, limit=limit)
    coming = log.follow(**wanted, after=past[-1].sequence if past else 0) if follow else None
    print_log(past, coming, describe, as_json=as_json)


def describe(record: AuditRecord) -> str:
    """What a guest chose has no space in it, so it cannot pass for another field."""
    target = f"{record.host}:{record.port}" if record.port else record.host
    chosen = (record.method, f"{target}{record.path}")
    named = {name: getattr(record, name) for name in ("secret", "rule", "key", "outcome")}
    words = (
        describe_time(record.time),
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
