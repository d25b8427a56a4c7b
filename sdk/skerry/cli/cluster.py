"""cluster init, add-key and replace-authority, node token, and secret rotate-key."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from skerry import Client
from skerry.cli import options, secrets
from skerry.cli.output import describe_time, print_json, print_table

app = typer.Typer(no_args_is_help=True, help="The secrets that a control side's replicas share.")
token_app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="What cluster_secrets names.")]


@app.command()
def init(folder: Folder) -> None:
    """Fill a new folder with a cluster's secrets. It needs no root, and no running stack."""
    from skerry_stack import cluster

    cluster.init(folder)
    _say(f"The secrets are in {folder}. Back it up: no secret can be read without master-key.")


@app.command(name="add-key")
def add_key(folder: Folder) -> None:
    """Add a master key. It is not used until `skerry secret rotate-key FOLDER`."""
    from skerry_stack import cluster

    cluster.open_keyring(folder).add_key()
    _say(f"Give master-key to every replica, then run: skerry secret rotate-key {folder}")


@app.command(name="replace-authority")
def replace_authority(folder: Folder) -> None:
    """Make a new internal authority and new tokens. The master key and the API key stay."""
    from skerry_stack import cluster

    cluster.replace_authority(folder)
    _say("Restart the control side with these files, then give each node the new node-token.")


@secrets.app.command(name="rotate-key")
def rotate_key(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[FOLDER]", help="With cluster_secrets: where the key was added."),
    ] = None,
) -> None:
    """Encrypt every secret under a new master key, and destroy the old one."""
    if folder:
        from skerry_stack import cluster

        keyring = cluster.open_keyring(folder)
        count = Client().cluster.rotate_master_key(keyring.fingerprint)
        keyring.drop_keys_before(keyring.newest)
    else:
        count = Client().cluster.rotate_master_key()
    _say(f"The master key is new; secrets under it: {count}. Back it up again.")


@token_app.callback(invoke_without_command=True)
def token(
    context: typer.Context,
    name: Annotated[str | None, typer.Option(help="The one node name that it can take.")] = None,
    ttl: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 30m or 7d. [default: 1h]")
    ] = None,
    reusable: Annotated[bool, typer.Option("--reusable", help="For many nodes.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a token with which a machine joins: `skerry up --join TOKEN`. Keep it secret."""
    if context.invoked_subcommand:
        return
    seconds = options.parse_duration("--ttl", ttl)
    made = Client().cluster.create_join_token(node=name, reusable=reusable, ttl=seconds)
    if as_json:
        print_json(asdict(made))
    else:
        print(made.token)


@token_app.command()
def ls(as_json: options.Json = False) -> None:
    """List the join tokens that have neither expired nor been revoked."""
    found = Client().cluster.join_tokens()
    if as_json:
        print_json([asdict(each) for each in found])
        return
    rows = (
        (
            *(each.id, each.node or "any", "yes" if each.reusable else "no", each.use_count),
            describe_time(each.expire_time),
        )
        for each in found
    )
    print_table([("ID", "NODE", "REUSABLE", "USES", "EXPIRES"), *rows])


@token_app.command()
def rm(id: Annotated[str, typer.Argument(metavar="ID", help="A join token's id.")]) -> None:
    """Revoke a join token. The nodes that have joined with it stay."""
    Client().cluster.revoke_join_token(id)


def _say(line: str) -> None:
    print(line, file=sys.stderr)
