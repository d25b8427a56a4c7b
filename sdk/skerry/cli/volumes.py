"""volume create, ls, get, release and rm."""

from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client, Volume
from skerry.cli import options
from skerry.cli.output import describe_size, describe_time, print_json, print_table

app = typer.Typer(no_args_is_help=True, help="Disks that outlive sandboxes.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A volume's name or id.")]
_COLUMNS = ("id", "name", "size", "writer", "readers", "updated")


@app.command()
def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What --volume will call it.")],
    size: Annotated[
        str | None, typer.Option("--size", metavar="SIZE", help="Such as 20G. [default: 8G]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Create an empty volume, and print its id."""
    size_mib = options.parse_size("--size", size)
    volume = Client().volumes.create(name, size_mib=size_mib)
    if as_json:
        print_json(asdict(volume))
    else:
        print(volume.id)


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List volumes, and the sandboxes that hold them."""
    found = Client().volumes.list()
    if as_json:
        print_json([asdict(volume) for volume in found])
    else:
        print_table([[column.upper() for column in _COLUMNS], *map(_describe, found)])


@app.command()
def get(name: Name, as_json: options.Json = False) -> None:
    """Show a volume."""
    volume = Client().volumes.get(name)
    if as_json:
        print_json(asdict(volume))
    else:
        print_table(zip(_COLUMNS, _describe(volume), strict=True))


@app.command()
def release(name: Name) -> None:
    """Take a volume from sandboxes whose delete cannot finish, and give up what they wrote."""
    Client().volumes.release(name)


@app.command()
def rm(name: Name) -> None:
    """Delete a volume and its files."""
    Client().volumes.delete(name)


def _describe(volume: Volume) -> list[str]:
    return [
        *(volume.id, volume.name, describe_size(volume.size_mib)),
        *(volume.writer, " ".join(volume.readers)),
        describe_time(volume.update_time),
    ]
