"""run and exec, which behave like the command that they run: same streams, signals and status."""

import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Annotated

import typer

from skerry import Client, Process, Sandbox, SkerryError, limits
from skerry.cli import audit, options
from skerry.cli.creating import Creation
from skerry.cli.output import complain

# As timeout(1) and the shell have them.
TIMED_OUT = 124
SKERRY_FAILED = 125
_STATUS_BY_REASON = {"PROGRAM_NOT_EXECUTABLE": 126, "PROGRAM_NOT_FOUND": 127}
_SIGKILL, _SIGPIPE = 9, 13

app = typer.Typer()

Command = Annotated[list[str], typer.Argument(metavar="-- CMD...", help="What to run.")]
Shell = Annotated[bool, typer.Option("--shell", "-s", help="CMD is a line for the guest's shell.")]
Cwd = Annotated[str | None, typer.Option("--cwd", "-w", help="The working folder. [default: ~]")]
User = Annotated[str | None, typer.Option("--user", "-u", help="A name or uid. [default: root]")]
Timeout = Annotated[
    str | None, typer.Option(metavar="TIME", help="Kill CMD and its children after, say, 5m.")
]
NoStdin = Annotated[bool, typer.Option("--no-stdin", "-n", help="Give CMD no input.")]


@app.command(context_settings={"allow_interspersed_args": False})
@options.taking(Creation)
def run(
    creation: Creation,
    command: Command,
    shell: Shell = False,
    cwd: Cwd = None,
    user: User = None,
    timeout: Timeout = None,
    no_stdin: NoStdin = False,
) -> None:
    """Create a sandbox, run a command in it, and delete it. Exits with the command's status."""
    made: list[Sandbox] = []

    def create() -> Sandbox:
        made.append(creation.create())
        return made[0]

    status = _run_in(create, command, shell, None, cwd, user, timeout, no_stdin)
    if status and made:
        # The sandbox is deleted by now, which is when its last records are stored.
        audit.explain_refusals(made[0].id)
    raise typer.Exit(status)


@app.command(name="exec")
def exec_(
    sandbox: options.SandboxName,
    command: Command,
    env: options.Env = None,
    shell: Shell = False,
    cwd: Cwd = None,
    user: User = None,
    timeout: Timeout = None,
    no_stdin: NoStdin = False,
) -> None:
    """Run a command in a sandbox. Exits with the command's status."""
    status = _run_in(
        lambda: nullcontext(Client().get(sandbox)),
        command,
        shell,
        env,
        cwd,
        user,
        timeout,
        no_stdin,
    )
    raise typer.Exit(status)


def _run_in(
    open_sandbox: Callable[[], AbstractContextManager[Sandbox]],
    command: list[str],
    shell: bool,
    env: list[str] | None,
    cwd: str | None,
    user: str | None,
    timeout: str | None,
    no_stdin: bool,
) -> int:
    signals = _Signals()
    try:
        seconds, variables = options.parse_duration("--timeout", timeout), options.parse_env(env)
        has_input = not no_stdin and _can_read_stdin()
        with open_sandbox() as sandbox:
            if signals.received:
                return 128 + signals.received[0]
            process = sandbox.start(
                " ".join(command) if shell else command,
                env=variables,
                cwd=cwd,
                user=user,
                timeout=seconds or None,
                stdin=has_input,
            )
            signals.forward_to(process)
            status = _relay(process, has_input, seconds)
    except SkerryError as error:
        complain(error)
        status = _STATUS_BY_REASON.get(error.reason, SKERRY_FAILED)
    return status


def _relay(process: Process, has_input: bool, timeout_seconds: float | None) -> int:
    try:
        result = process.communicate(
            _read_stdin() if has_input else None,
            on_stdout=partial(_write, 1),
            on_stderr=partial(_write, 2),
        )
    except OSError as error:
        with suppress(SkerryError):
            process.signal(_SIGKILL)
        if isinstance(error, BrokenPipeError):
            return 128 + _SIGPIPE
        raise SkerryError(f"cannot pass on the command's input or output: {error}") from None
    if result.timed_out:
        complain(f"the command was killed after its timeout of {timeout_seconds:g} s")
        return TIMED_OUT
    return result.exit_code


class _Signals:
    """Passes signals on, so that the command ends and its sandbox is deleted in the usual way.

    The second one kills the command, and the third ends this program whatever it is waiting for.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        self._process: Process | None = None
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def forward_to(self, process: Process) -> None:
        self._process = process
        if self.received:
            self._forward(process)

    def _on_signal(self, number: int, _: object) -> None:
        self.received.append(number)
        if len(self.received) > 2:
            os._exit(128 + number)
        # The handler has interrupted a gRPC call, so it must not make one on the same thread.
        if self._process:
            threading.Thread(target=self._forward, args=(self._process,), daemon=True).start()
        else:
            os.write(2, b"skerry: interrupted; waiting to clean up\n")

    def _forward(self, process: Process) -> None:
        with suppress(SkerryError):
            process.signal(self.received[0] if len(self.received) == 1 else _SIGKILL)


def _can_read_stdin() -> bool:
    """Reading the terminal from the background would stop this program."""
    if sys.stdin is None:
        return False
    try:
        os.read(0, 0)
        return not (os.isatty(0) and hasattr(os, "tcgetpgrp")) or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _read_stdin() -> Iterator[bytes]:
    """Unbuffered, because a thread that holds the buffer's lock would abort Python's exit."""
    while True:
        try:
            data = os.read(0, limits.MAX_STDIN_CHUNK_BYTES)
        except BlockingIOError:
            select.select([0], [], [])
            continue
        if not data:
            return
        yield data


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
