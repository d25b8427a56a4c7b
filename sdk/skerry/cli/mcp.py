"""mcp."""

import asyncio
import signal
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from typing import Annotated

import typer

from skerry.cli import options
from skerry.cli.creating import Creation
from skerry.mcp import limits

app = typer.Typer()


@app.command()
@options.taking(Creation)
def mcp(
    creation: Creation,
    max_sandboxes: Annotated[
        int, typer.Option(min=1, help="How many the agent may have, forks and all.")
    ] = limits.DEFAULT_SANDBOXES,
    max_checkpoints: Annotated[
        int, typer.Option(min=0, help="How many the agent may have.")
    ] = limits.DEFAULT_CHECKPOINTS,
) -> None:
    """Give an agent a sandbox, as an MCP server on standard input and output."""
    # The library takes longer to load than the rest of the CLI.
    from skerry.mcp import server

    for number in server.ENDING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    creation = replace(
        creation,
        labels=["made-by=mcp", *(creation.labels or ())],
        delete_after=creation.delete_after or f"{limits.ABANDONED_HOURS}h",
    )
    with ExitStack() as on_failure:
        # Standard output is the protocol's.
        with redirect_stdout(sys.stderr):
            sandbox = on_failure.enter_context(creation.create())
        asyncio.run(server.serve(sandbox.id, max_sandboxes, max_checkpoints))
        on_failure.pop_all()
