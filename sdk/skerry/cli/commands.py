"""run, exec and shell, which behave like what they run: same streams, signals and status."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from skerry import Client, Process, Sandbox
from skerry.cli import audit, options, streams, terminal
from skerry.cli.creating import Creation

app = typer.Typer()

Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")]
Shell = Annotated[bool, typer.Option("--shell", "-s", help="CMD is a line for the guest's shell.")]
Cwd = Annotated[
    str | None,
    typer.Option("--cwd", "-w", help="The working folder. [default: the template's, or ~]"),
]
User = Annotated[
    str | None,
    typer.Option("--user", "-u", help="USER[:GROUP]. [default: the template's, or root]"),
]
Timeout = Annotated[
    str | None, typer.Option(metavar="TIME", help="Kill CMD and its children after, say, 5m.")
]
NoStdin = Annotated[bool, typer.Option("--no-stdin", "-n", help="Give CMD no input.")]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Run CMD in a terminal.")]


@dataclass(frozen=True)
class _Launch:
    command: Command
    shell: Shell = False
    cwd: Cwd = None
    user: User = None
    timeout: Timeout = None
    no_stdin: NoStdin = False
    tty: Tty = False

    def plan(self, env: list[str] | None) -> dict[str, Any]:
        """The arguments of `start`, checked before any sandbox is made for them."""
        return {
            "command": " ".join(self.command) if self.shell else self.command,
            "env": (terminal.own_type() if self.tty else {}) | options.parse_env(env),
            "cwd": self.cwd,
            "user": self.user,
            "timeout": options.parse_duration("--timeout", self.timeout) or None,
            "terminal": terminal.own_size() if self.tty else None,
        }

    def run_in(
        self,
        open_sandbox: Callable[[], AbstractContextManager[Sandbox]],
        env: list[str] | None = None,
        name: str | None = None,
    ) -> int:
        signals = streams.Signals()
        with streams.failing_apart():
            plan, has_input = self.plan(env), not self.no_stdin and streams.can_read_stdin()
            with open_sandbox() as sandbox:
                if signals.received:
                    return 128 + signals.received[0]
                process = sandbox.start(**plan, stdin=has_input, name=name)
                return _see_through(process, signals, has_input, self.tty, plan["timeout"])


@dataclass(frozen=True)
class _Run(Creation, _Launch):
    pass


@app.command(context_settings={"allow_interspersed_args": False})
@options.taking(_Run)
def run(asked: _Run) -> None:
    """Create a sandbox, run a command in it, and delete it. Exits with the command's status."""
    made: list[Sandbox] = []

    def create() -> Sandbox:
        made.append(asked.create())
        return made[0]

    status = asked.run_in(create)
    if status and made:
        # The sandbox is deleted by now, which is when its last records are stored.
        audit.explain_refusals(made[0].id)
    raise typer.Exit(status)


@app.command(name="exec")
@options.taking(_Launch)
def exec_(
    launch: _Launch,
    sandbox: options.SandboxName,
    env: options.Env = None,
    name: options.Name = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave CMD running, and print its id.")
    ] = False,
) -> None:
    """Run a command in a sandbox. Exits with the command's status."""
    if not detach:
        raise typer.Exit(launch.run_in(lambda: nullcontext(Client().get(sandbox)), env, name))
    with streams.failing_apart():
        plan, found = launch.plan(env), Client().get(sandbox)
        print(found.start(**plan, stdin=not launch.no_stdin, name=name, detached=True).id)


@app.command()
def shell(
    sandbox: options.SandboxName, env: options.Env = None, cwd: Cwd = None, user: User = None
) -> None:
    """Log in to a sandbox, as with ssh. Enter, ~ and . hangs up."""
    signals, has_input = streams.Signals(), streams.can_read_stdin()
    # As with ssh, commands that are piped in are run without a terminal.
    tty = has_input and os.isatty(0)
    with streams.failing_apart():
        variables = (terminal.own_type() if tty else {}) | options.parse_env(env)
        size = terminal.own_size() if tty else None
        processes = Client().get(sandbox).processes
        process = processes.shell(terminal=size, env=variables, cwd=cwd, user=user)
        if not has_input:
            process.close_stdin()
        raise typer.Exit(_see_through(process, signals, has_input, tty))


def _see_through(
    process: Process,
    signals: streams.Signals,
    has_input: bool,
    tty: bool,
    timeout_seconds: float | None = None,
) -> int:
    signals.forward_to(process)
    if tty and has_input and os.isatty(0):
        return terminal.interact(process, hangs_up=True)
    return streams.relay(process, has_input, timeout_seconds)
