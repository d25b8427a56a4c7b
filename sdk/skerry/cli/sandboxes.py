"""create, ls, get, policy and rm."""

from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client, Mount, SandboxInfo, SkerryError
from skerry.cli import options
from skerry.cli.creating import Creation
from skerry.cli.output import (
    complain,
    describe_seconds,
    describe_size,
    describe_time,
    describe_vmm,
    print_json,
    print_table,
)
from skerry.errors import InvalidArgumentError, NotFoundError

app = typer.Typer()


@app.command()
@options.taking(Creation)
def create(
    creation: Creation,
    request_id: Annotated[
        str | None, typer.Option(help="A repeat with this value gives the same sandbox.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Create a sandbox, and print its id."""
    sandbox = creation.create(request_id)
    if sandbox.info.state in ("failed", "deleting", "deleted"):
        raise SkerryError(
            f"that --request-id made {sandbox.id}, which is {sandbox.info.state}; use another"
        )
    if as_json:
        print_json(asdict(sandbox.info))
    else:
        print(sandbox.id)


@app.command()
def ls(
    labels: options.Labels = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
    as_json: options.Json = False,
) -> None:
    """List sandboxes, newest first. With labels, only those that have them all."""
    found = [each.info for each in Client().list(labels=options.parse_pairs("--label", labels))]
    if as_json:
        print_json([asdict(info) for info in found])
    elif quiet:
        print_table([info.id] for info in found)
    else:
        columns = ("id", "name", "state", "template", "vcpus", "memory", "node", "created")
        rows = ([_describe(info)[column] for column in columns] for info in found)
        print_table([[column.upper() for column in columns], *rows])


@app.command()
def get(sandbox: options.SandboxName, as_json: options.Json = False) -> None:
    """Show a sandbox."""
    info = Client().get(sandbox).info
    if as_json:
        print_json(asdict(info))
    else:
        print_table(row for row in _describe(info).items() if row[1])


@app.command()
def policy(
    sandbox: options.SandboxName,
    allow: options.Allow = None,
    deny: options.Deny = None,
    close: Annotated[bool, typer.Option("--close", help="Allow nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what a sandbox may reach. With rules, replace all of that, while it runs."""
    if close and (allow or deny):
        raise InvalidArgumentError("--close cannot be used with --allow or --deny")
    if deny and not allow:
        raise InvalidArgumentError("the whole policy is replaced, so give --allow beside --deny")
    found = Client().get(sandbox)
    info = found.set_policy(allow or (), deny or ()) if allow or close else found.info
    rules = {"allow": info.allow, "deny": info.deny}
    if as_json:
        print_json(rules)
    else:
        print_table((effect, rule) for effect, listed in rules.items() for rule in listed)


@app.command()
def rm(
    sandboxes: Annotated[list[str], typer.Argument(metavar="ID...", help="Ids or names.")],
    force: Annotated[bool, typer.Option("--force", "-f", help="Ignore missing ones.")] = False,
) -> None:
    """Delete sandboxes and their disks."""
    client, failed = Client(), False
    for sandbox in sandboxes:
        try:
            client.get(sandbox).delete()
        except SkerryError as error:
            if not (force and isinstance(error, NotFoundError)):
                complain(error)
                failed = True
    raise typer.Exit(int(failed))


def _describe(info: SandboxInfo) -> dict[str, object]:
    return {
        "id": info.id,
        "name": info.name,
        "state": info.state,
        "failure": info.failure,
        "template": info.template,
        "version": info.template_version,
        "user": info.user,
        "cwd": info.cwd,
        "vcpus": info.vcpus,
        "memory": describe_size(info.memory_mib),
        "disk": describe_size(info.disk_mib),
        "labels": " ".join(f"{key}={value}" for key, value in info.labels.items()),
        "env": " ".join(info.env),
        "allow": ", ".join(info.allow),
        "deny": ", ".join(info.deny),
        "secrets": ", ".join(info.secrets),
        "volumes": ", ".join(map(_describe_mount, info.volumes)),
        "from": info.checkpoint,
        "parent": info.parent,
        **{
            name: describe_seconds(seconds)
            for name, seconds in (
                ("pause after", info.idle.pause_after),
                ("idle timeout", info.idle.suspend_after),
                ("delete after", info.idle.delete_after),
                ("lifetime", info.idle.lifetime),
                ("checkpoint every", info.schedule.full_every),
                ("disk checkpoint every", info.schedule.disk_every),
            )
        },
        "node": info.node,
        "vmm": describe_vmm(info.vmm),
        "created": describe_time(info.create_time),
    }


def _describe_mount(mount: Mount) -> str:
    return f"{mount.volume}:{mount.path}{':ro' * mount.read_only}{' (a clone)' * mount.is_clone}"
