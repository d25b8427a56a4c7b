"""checkpoint, with its ls and rm."""

from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from skerry import Client
from skerry.cli import options
from skerry.cli.output import print_json, print_table


class _TakingByDefault(TyperGroup):
    """`skerry checkpoint ID` is `skerry checkpoint take ID`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_plain = args and args[0] not in (*self.commands, "-h", "--help")
        return super().parse_args(ctx, ["take", *args] if is_plain else args)


app = typer.Typer(
    cls=_TakingByDefault,
    no_args_is_help=True,
    help="Save a sandbox's state with `checkpoint ID`, or list and delete what was saved.",
)


@app.command()
def take(
    sandbox: options.SandboxName,
    name: Annotated[str | None, typer.Option(help="Unique among the sandbox's.")] = None,
    disk_only: Annotated[bool, typer.Option("--disk-only", help="Files, and no memory.")] = False,
    as_json: options.Json = False,
) -> None:
    """Take a checkpoint, and print its id. The word `take` can be left out."""
    checkpoint = Client().get(sandbox).checkpoint(name, disk_only=disk_only)
    if as_json:
        print_json(asdict(checkpoint))
    else:
        print(checkpoint.id)


@app.command()
def ls(
    sandbox: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only this one's.")] = None,
    as_json: options.Json = False,
) -> None:
    """List checkpoints, newest first."""
    found = Client().checkpoints.list(sandbox=sandbox)
    if as_json:
        print_json([asdict(checkpoint) for checkpoint in found])
        return
    rows = (
        (
            *(each.id, each.name, each.sandbox),
            ("disk" if each.disk_only else "full") + ", scheduled" * each.scheduled,
            f"{each.stored_bytes / 2**20:.1f} MiB",
            f"{each.create_time.astimezone():%Y-%m-%d %H:%M:%S}",
        )
        for each in found
    )
    print_table([("ID", "NAME", "SANDBOX", "KIND", "ADDED", "CREATED"), *rows])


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
