"""org create, ls and rm."""

from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client
from skerry.cli import options
from skerry.cli.output import describe_time, print_json, print_table

app = typer.Typer(no_args_is_help=True, help="Organisations: the installation's tenants.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="An organisation's name.")]


@app.command()
def create(name: Name, as_json: options.Json = False) -> None:
    """Create an organisation, and print its id."""
    organisation = Client().organisations.create(name)
    if as_json:
        print_json(asdict(organisation))
    else:
        print(organisation.id)


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List the organisations that this key can see."""
    found = Client().organisations.list()
    if as_json:
        print_json([asdict(each) for each in found])
    else:
        rows = ([each.id, each.name, describe_time(each.create_time)] for each in found)
        print_table([["ID", "NAME", "CREATED"], *rows])


@app.command()
def rm(name: Name) -> None:
    """Delete an organisation that has no projects, and its secrets."""
    Client().organisations.delete(name)
