"""key create, ls, get and revoke."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client, Key
from skerry.cli import options
from skerry.cli.output import describe_time, print_json, print_table

app = typer.Typer(no_args_is_help=True, help="API keys, each for one project and with a role.")

_COLUMNS = ("id", "name", "project", "role", "state", "expires", "creator")


@app.command()
def create(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="Who or what it is for.")] = "",
    project: options.Project = None,
    role: Annotated[str, typer.Option(help="viewer, member, admin or operator.")] = "member",
    ttl: Annotated[
        str | None,
        typer.Option("--ttl", metavar="TIME", help="How long it works, such as 90d."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Create a key and print it. It is never shown again."""
    seconds = options.parse_duration("--ttl", ttl)
    key = Client().keys.create(name, project=project, role=role, ttl=seconds)
    if as_json:
        print_json(asdict(key))
    else:
        print(key.secret)
        print(
            f"This is {key.id}, {key.role} of {key.project}. It is not shown again.",
            file=sys.stderr,
        )


@app.command()
def ls(
    project: options.Project = None,
    ended: Annotated[bool, typer.Option("--all", "-a", help="Also expired and revoked.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the organisation's keys, or for an operator all."""
    found = Client().keys.list(project=project, show_ended=ended)
    if as_json:
        print_json([_fields(key) for key in found])
    else:
        print_table([[column.upper() for column in _COLUMNS], *map(_describe, found)])


@app.command()
def get(
    id: Annotated[str, typer.Argument(metavar="[ID]", help="A key's id.")] = "current",
    as_json: options.Json = False,
) -> None:
    """Show a key, by default the one in use."""
    key = Client().keys.get(id)
    if as_json:
        print_json(_fields(key))
    else:
        print_table(zip(_COLUMNS, _describe(key), strict=True))


@app.command()
def revoke(id: Annotated[str, typer.Argument(metavar="ID", help="A key's id.")]) -> None:
    """End a key for good, with its open calls, builds, access tokens and preview links."""
    Client().keys.revoke(id)


def _fields(key: Key) -> dict[str, object]:
    return {name: value for name, value in asdict(key).items() if name != "secret"}


def _describe(key: Key) -> list[str]:
    expires = describe_time(key.expire_time) if key.expire_time else "never"
    return [key.id, key.name, key.project, key.role, key.state, expires, key.creator]
