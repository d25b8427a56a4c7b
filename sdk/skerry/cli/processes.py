"""ps, logs, attach, wait and kill, for commands that run on without their client."""

import os
import re
import shlex
import threading
from dataclasses import asdict
from typing import Annotated

import typer

from skerry import Client, Process, ProcessInfo, SkerryError
from skerry.cli import options, streams, terminal
from skerry.cli.output import complain, describe_time, print_json, print_table
from skerry.errors import InvalidArgumentError, quoted

# In the order of their numbers in the guest, which are not those of every client's system.
_SIGNALS = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2"),
    *("PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG"),
    *("XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS"),
)

app = typer.Typer()

ProcessName = Annotated[str, typer.Argument(metavar="PROCESS", help="A process's id or name.")]
Offset = Annotated[
    int, typer.Option(help="Begin after this many bytes, or if negative so many before the end.")
]


@app.command()
def ps(
    sandbox: options.SandboxName,
    show_ended: Annotated[bool, typer.Option("--all", "-a", help="Also those that ended.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the commands that were started in a sandbox, oldest first."""
    found = Client().get(sandbox).processes.list(show_ended=show_ended)
    if as_json:
        print_json(
            [
                asdict(each) | {"terminal": each.terminal and each.terminal._asdict()}
                for each in found
            ]
        )
        return
    rows = (
        (
            *(each.id, each.name, each.pid, each.user, _state(each)),
            describe_time(each.start_time),
            shlex.join(each.argv),
        )
        for each in found
    )
    print_table([("ID", "NAME", "PID", "USER", "STATE", "STARTED", "COMMAND"), *rows])


@app.command()
def logs(
    sandbox: options.SandboxName,
    process: ProcessName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    offset: Offset = 0,
) -> None:
    """Print a command's output. This never holds the command back."""
    found = Client().get(sandbox).processes.attach(process, offset=offset, passive=True)
    streams.show_output(found, follow)


@app.command()
def attach(
    sandbox: options.SandboxName,
    process: ProcessName,
    offset: Offset = 0,
    no_stdin: Annotated[bool, typer.Option("--no-stdin", "-n", help="Give it no input.")] = False,
    close_stdin: Annotated[
        bool, typer.Option("--close-stdin", help="End its input when yours ends.")
    ] = False,
) -> None:
    """Join a command's input and output, and exit with its status. Leaving does not end it."""
    with streams.failing_apart():
        found = Client().get(sandbox).processes.attach(process, offset=offset)
        has_input = not no_stdin and streams.can_read_stdin()
        if has_input and os.isatty(0) and found.info().terminal:
            raise typer.Exit(terminal.interact(found, hangs_up=False))
        threading.Thread(target=_feed, args=(found, has_input, close_stdin), daemon=True).start()
        streams.show_output(found)
        assert found.exit is not None
        raise typer.Exit(streams.status_of(found.exit))


@app.command()
def wait(
    sandbox: options.SandboxName,
    process: ProcessName,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after, say, 5m. It runs on.")
    ] = None,
) -> None:
    """Wait for a command to end, and exit with its status."""
    with streams.failing_apart():
        seconds = options.parse_duration("--timeout", timeout)
        exit = Client().get(sandbox).processes.attach(process).wait(seconds)
    if exit is None:
        complain(f"process {process} is still running")
    raise typer.Exit(streams.status_of(exit) if exit else streams.TIMED_OUT)


@app.command()
def kill(
    sandbox: options.SandboxName,
    processes: Annotated[list[str], typer.Argument(metavar="PROCESS...", help="Ids or names.")],
    signal: Annotated[
        str, typer.Option("--signal", "-s", help="A name or number. KILL ends every descendant.")
    ] = "TERM",
) -> None:
    """Send a signal to commands."""
    number, known = parse_signal(signal), Client().get(sandbox).processes
    for process in [known.attach(each) for each in dict.fromkeys(processes)]:
        process.signal(number)


def parse_signal(text: str) -> int:
    name = text.strip().upper().removeprefix("SIG")
    if name in _SIGNALS:
        return _SIGNALS.index(name) + 1
    if re.fullmatch("[0-9]{1,3}", name):
        return int(name)
    raise InvalidArgumentError(
        f"--signal cannot be {quoted(text)}; give a name like TERM or KILL, or a number"
    )


def _state(process: ProcessInfo) -> str:
    if process.exit is None:
        return "running"
    return "timed out" if process.exit.timed_out else f"exited {process.exit.exit_code}"


def _feed(process: Process, has_input: bool, close: bool) -> None:
    try:
        for data in streams.read_stdin() if has_input else ():
            if not process.write(data):
                return
        if close:
            process.close_stdin()
    except (SkerryError, OSError) as error:
        complain(f"input is no longer passed on: {error}")
