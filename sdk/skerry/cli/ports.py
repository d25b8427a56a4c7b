"""port-forward and preview."""

import json
import re
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client
from skerry.cli import options
from skerry.cli.output import complain, describe_time, print_json, print_table
from skerry.errors import InvalidArgumentError, quoted

app = typer.Typer()


@app.command(name="port-forward")
def port_forward(
    sandbox: options.SandboxName,
    ports: Annotated[
        list[str],
        typer.Argument(metavar="[LOCAL:]PORT...", help="With `:PORT`, any free local port."),
    ],
    address: Annotated[str, typer.Option(help="Where to listen.")] = "127.0.0.1",
    as_json: options.Json = False,
) -> None:
    """Carry TCP connections from local ports into a sandbox, until interrupted."""
    pairs, found = [parse_ports(text) for text in ports], Client().get(sandbox)
    with ExitStack() as forwards, suppress(KeyboardInterrupt):
        for local_port, port in pairs:
            forward = found.ports.forward(
                port, local_port=local_port, host=address, on_error=complain
            )
            forwards.enter_context(forward)
            shown = {"address": forward.address, "sandbox": found.id, "port": port}
            line = json.dumps(shown) if as_json else f"{forward.address} -> {found.id}:{port}"
            print(line, flush=True)
        while True:
            # Ctrl-C may reach another thread, and is then acted on when this one wakes.
            time.sleep(0.2)


@app.command()
def preview(
    sandbox: options.SandboxName,
    port: Annotated[int | None, typer.Argument(metavar="[PORT]", help="In the sandbox.")] = None,
    ttl: Annotated[str, typer.Option(metavar="TIME", help="How long the link works.")] = "1h",
    revoke: Annotated[str | None, typer.Option(metavar="PREVIEW", help="Delete this one.")] = None,
    as_json: options.Json = False,
) -> None:
    """Print a link that opens a port in a browser. With no port, list the sandbox's links."""
    if revoke is not None and port is not None:
        raise InvalidArgumentError("PORT cannot be used with --revoke; give one of them")
    seconds, ports = options.parse_duration("--ttl", ttl) or 0, Client().get(sandbox).ports
    if revoke is not None:
        ports.revoke(revoke)
    elif port is None and as_json:
        print_json([asdict(each) for each in ports.previews()])
    elif port is None:
        rows = (
            (each.id, each.port, describe_time(each.expire_time), each.origin)
            for each in ports.previews()
        )
        print_table([("ID", "PORT", "EXPIRES", "ORIGIN"), *rows])
    elif as_json:
        print_json(asdict(ports.preview(port, ttl=seconds)))
    else:
        print(ports.preview(port, ttl=seconds).url)


def parse_ports(text: str) -> tuple[int, int]:
    """The local port and the sandbox's."""
    match = re.fullmatch("(?:([0-9]{0,9}):)?([0-9]{1,9})", text.strip())
    if not match:
        raise InvalidArgumentError(f"{quoted(text)} is not a port; give 3000, 8080:3000 or :3000")
    return int(match[2] if match[1] is None else match[1] or 0), int(match[2])
