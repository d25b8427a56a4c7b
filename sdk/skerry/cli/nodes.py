"""node ls, get, drain, undrain and rm."""

import sys
import time
from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client, Drain, Node
from skerry.cli import options
from skerry.cli.output import describe_size, describe_vmm, print_json, print_table
from skerry.errors import FailedPreconditionError, printable

app = typer.Typer(no_args_is_help=True, help="The machines that run sandboxes.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A node's name.")]
_COLUMNS = ("node", "state", "sandboxes", "vcpus", "memory", "warm", "vmm")


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List the nodes."""
    nodes = Client().nodes.list()
    if as_json:
        print_json(list(map(asdict, nodes)))
    else:
        print_nodes(nodes)


@app.command()
def get(name: Name, as_json: options.Json = False) -> None:
    """Show a node."""
    node = Client().nodes.get(name)
    if as_json:
        print_json(asdict(node))
    else:
        print_table([*zip(_COLUMNS, _describe(node), strict=True), ("restores", node.fingerprint)])


@app.command()
def drain(
    name: Name,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Do not wait for it.")] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Fail if a sandbox is stuck by then.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Move a node's sandboxes to other nodes, processes and all, and give it no more."""
    seconds = options.parse_duration("--timeout", timeout)
    nodes, began, said = Client().nodes, time.monotonic(), set()

    def show(progress: Drain) -> None:
        moved = f"{progress.total - progress.remaining} of {progress.total} sandboxes have left"
        lines = (progress.warning and f"warning: {progress.warning}", moved, progress.problem)
        for line in lines:
            if line and line not in said:
                said.add(line)
                print(printable(line, 2000), file=sys.stderr, flush=True)
        if seconds is not None and progress.remaining and time.monotonic() - began > seconds:
            raise FailedPreconditionError(
                f"node {name} still has sandboxes ({progress.remaining}); the drain goes on until "
                f"`skerry node undrain {name}`"
            )

    progress = nodes.drain(name, dry_run=dry_run)
    show(progress)
    if not (dry_run or detach):
        progress = nodes.wait_until_drained(name, show)
    if as_json:
        print_json(asdict(progress))


@app.command()
def undrain(name: Name) -> None:
    """End a drain, so that the node is given sandboxes again."""
    Client().nodes.undrain(name)


@app.command()
def rm(
    name: Name,
    force: Annotated[bool, typer.Option("--force", help="Give up its sandboxes.")] = False,
) -> None:
    """Take a node out of the installation. It needs a token to join again."""
    Client().nodes.delete(name, force=force)


def print_nodes(nodes: list[Node]) -> None:
    print_table([[column.upper() for column in _COLUMNS], *map(_describe, nodes)])


def _describe(node: Node) -> list[object]:
    state = "lost" if node.lost else "connected" if node.connected else "disconnected"
    if node.draining:
        state += ",draining" if node.sandbox_count else ",drained"
    sizes = node.sandbox_count, node.vcpus, describe_size(node.memory_mib), node.warm_slots
    return [node.name, state, *sizes, describe_vmm(node.vmm)]
