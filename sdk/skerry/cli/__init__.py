"""The `skerry` command. It loads server code only for the commands that manage a stack."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from skerry.cli import (
    audit,
    backups,
    checkpoints,
    cluster,
    commands,
    events,
    files,
    keys,
    lifecycle,
    mcp,
    nodes,
    organisations,
    ports,
    processes,
    projects,
    sandboxes,
    secrets,
    stack,
    templates,
    trace,
    usage,
    volumes,
)
from skerry.cli.output import complain
from skerry.errors import SkerryError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (
    commands,
    processes,
    files,
    ports,
    sandboxes,
    lifecycle,
    trace,
    events,
    audit,
    usage,
    mcp,
    stack,
    backups,
):
    app.add_typer(group.app)
app.add_typer(checkpoints.app, name="checkpoint")
app.add_typer(templates.app, name="template")
app.add_typer(volumes.app, name="volume")
app.add_typer(secrets.app, name="secret")
app.add_typer(organisations.app, name="org")
app.add_typer(projects.app, name="project")
app.add_typer(keys.app, name="key")
app.add_typer(nodes.app, name="node")
nodes.app.add_typer(cluster.token_app, name="token")
app.add_typer(cluster.app, name="cluster")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"skerry {version('skerry')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Self-hosted microVM sandboxes for AI agents."""


def main() -> None:
    try:
        app(prog_name="skerry")
    except (SkerryError, OSError) as error:
        complain(error)
        sys.exit(1)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:
            # Otherwise Python reports it again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
