"""checkpoint, with its ls, get and rm."""

from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from skerry import Checkpoint, Client
from skerry.cli import options
from skerry.cli.output import describe_time, print_json, print_table

_COLUMNS = ("id", "name", "sandbox", "kind", "added", "created")


class _CreatingByDefault(TyperGroup):
    """`skerry checkpoint ID` is `skerry checkpoint create ID`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_plain = args and args[0] not in (*self.commands, "-h", "--help")
        return super().parse_args(ctx, ["create", *args] if is_plain else args)


app = typer.Typer(
    cls=_CreatingByDefault,
    no_args_is_help=True,
    help="Save a sandbox's state with `checkpoint ID`, or list and delete what was saved.",
)


@app.command()
def create(
    sandbox: options.SandboxName,
    name: Annotated[str | None, typer.Option(help="Unique among the sandbox's.")] = None,
    disk_only: Annotated[bool, typer.Option("--disk-only", help="Files, and no memory.")] = False,
    as_json: options.Json = False,
) -> None:
    """Take a checkpoint, and print its id. The word `create` can be left out."""
    checkpoint = Client().get(sandbox).checkpoint(name, disk_only=disk_only)
    if as_json:
        print_json(asdict(checkpoint))
    else:
        print(checkpoint.id)


@app.command()
def ls(sandbox: options.OnlySandbox = None, as_json: options.Json = False) -> None:
    """List checkpoints, newest first."""
    found = Client().checkpoints.list(sandbox=sandbox)
    if as_json:
        print_json([asdict(checkpoint) for checkpoint in found])
    else:
        print_table([[column.upper() for column in _COLUMNS], *map(_describe, found)])


@app.command()
def get(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="Its id or name.")],
    as_json: options.Json = False,
) -> None:
    """Show a checkpoint."""
    found = Client().checkpoints.get(checkpoint)
    if as_json:
        print_json(asdict(found))
    else:
        print_table(zip(_COLUMNS, _describe(found), strict=True))


@app.command()
def rm(
    checkpoints: Annotated[
        list[str], typer.Argument(metavar="CHECKPOINT...", help="Ids or names.")
    ],
) -> None:
    """Delete checkpoints. Nothing that was made from them is harmed."""
    client = Client()
    for checkpoint in [client.checkpoints.get(each) for each in dict.fromkeys(checkpoints)]:
        client.checkpoints.delete(checkpoint)


def _describe(checkpoint: Checkpoint) -> list[str]:
    return [
        *(checkpoint.id, checkpoint.name, checkpoint.sandbox),
        ("disk" if checkpoint.disk_only else "full") + ", scheduled" * checkpoint.scheduled,
        f"{checkpoint.stored_bytes / 2**20:.1f} MiB",
        describe_time(checkpoint.create_time),
    ]
