"""The operator's commands. Each imports `skerry_stack` when it runs, so no other command pays."""

import shlex
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from skerry import Client, SkerryError, config
from skerry.cli import nodes, options
from skerry.cli.output import complain, print_json, print_table

_E2B_URLS = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")

app = typer.Typer()


@app.command()
def setup() -> None:
    """Build the guest and the base template. Where KVM works, fetch Firecracker too."""
    from skerry_stack import operations

    operations.setup()


@app.command()
def doctor(as_json: options.Json = False) -> None:
    """Check this machine. Its VMM is proved by a real boot, snapshot and restore."""
    from skerry_stack import doctor

    checks = doctor.examine()
    if as_json:
        print_json([asdict(check) for check in checks])
    else:
        print_table(("ok" if check.ok else "FAILED", check.name, check.detail) for check in checks)
    raise typer.Exit(0 if all(check.ok for check in checks) else 1)


class Measure(StrEnum):
    LATENCY = "latency"
    HIT_RATE = "hit-rate"
    BURST = "burst"
    IDLE = "idle"
    RECORDS = "records"
    STARTUP = "startup"


def _rate(rate: float) -> float:
    # Unlike a range of the option's own, this refuses `nan`.
    if not 0.01 <= rate <= 100:
        raise typer.BadParameter("it must be from 0.01 to 100")
    return rate


@app.command()
def bench(
    only: Annotated[
        list[Measure] | None,
        typer.Option(metavar="NAME", help=f"Any of: {', '.join(Measure)}. [default: all]"),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="How often each side is timed.")
    ] = 30,
    rate: Annotated[
        float,
        typer.Option(callback=_rate, metavar="PER_SECOND", help="Of creates, for hit-rate."),
    ] = 1,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE.svg", help="Draw the latencies there.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure creates on this machine, in temporary stacks. A running stack is left alone."""
    from skerry_stack.bench import run

    run.bench(only or (), rounds, rate, plot, as_json=as_json)


@app.command()
def up(
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is up.")] = False,
    join: Annotated[
        str | None,
        typer.Option(
            metavar="TOKEN",
            help="Be a node of another stack: `skerry node token`'s line, a file that holds it, "
            "or - for standard input.",
        ),
    ] = None,
    no_node: Annotated[
        bool, typer.Option("--no-node", help="Run the control side alone, for remote nodes.")
    ] = False,
) -> None:
    """Start the services, after building whatever is missing."""
    from skerry_stack import operations

    operations.up(detach=detach, join=join, no_node=no_node)


@app.command()
def down(
    force: Annotated[
        bool, typer.Option("--force", help="End sandboxes, and keep only their disks.")
    ] = False,
) -> None:
    """Suspend the sandboxes, and stop the services."""
    from skerry_stack import operations

    operations.down(force=force)


@app.command()
def serve(
    name: Annotated[
        str,
        typer.Argument(metavar="NAME", help="A service, or `node` to prepare a node."),
    ],
    ready_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What `node` makes when it has prepared.")
    ] = None,
) -> None:
    """Run one service alone, as a container does."""
    from skerry_stack import alone

    alone.serve(name, ready_file)


@nodes.app.command()
def leave() -> None:
    """On a node that is about to stop: move its sandboxes away, or else suspend them."""
    from skerry_stack import alone

    alone.leave()


@app.command()
def status(as_json: options.Json = False) -> None:
    """Show the services and the nodes. Exits with 0 only if all is well."""
    from skerry_stack import status

    local = status.read(config.home())
    found, problem = [], local.problem() if local else ""
    if not local or local.url:
        try:
            found = Client().nodes.list()
            if not any(node.connected for node in found):
                problem = problem or "no node is connected, so no sandbox can be created"
        except SkerryError as error:
            problem = problem or str(error)
    if as_json:
        services = [asdict(service) for service in local.services] if local else []
        summary = {"ok": not problem, "problem": problem, "url": local.url if local else None}
        print_json({**summary, "services": services, "nodes": list(map(asdict, found))})
    else:
        if local:
            urls = f"{local.url} (gRPC), {local.http_url} (HTTP) and {local.e2b_url} (E2B)"
            where = f" at {urls}" if local.url else ""
            print(f"Skerry runs from {config.home()}{where}\n")
            rows = ((s.name, s.state, s.pid or "", s.restarts) for s in local.services)
            print_table([("SERVICE", "STATE", "PID", "RESTARTS"), *rows])
            print()
        if found:
            nodes.print_nodes(found)
        if problem:
            complain(problem)
    raise typer.Exit(1 if problem else 0)


@app.command()
def env(as_json: options.Json = False) -> None:
    """Print the lines that point a client at this stack. Use: eval "$(skerry env)"."""
    from skerry_stack import status

    connection, local = config.find(), status.read(config.home())
    variables = {"SKERRY_URL": connection.url, "SKERRY_API_KEY": connection.api_key}
    if connection.ca_file:
        variables["SKERRY_CA_FILE"] = connection.ca_file
    if local and local.url == connection.url:
        variables["SKERRY_HTTP_URL"] = local.http_url
        variables |= dict.fromkeys(_E2B_URLS, local.e2b_url)
        variables["E2B_DOMAIN"] = local.e2b_domain
        # Some of E2B's SDKs refuse a key that does not begin as theirs do.
        variables["E2B_API_KEY"] = connection.api_key.replace("skr_", "e2b_", 1)
    if as_json:
        print_json(variables)
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
