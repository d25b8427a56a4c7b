"""Joins this program's input, output and signals to those of a command in a sandbox."""

import os
import select
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import typer

from skerry import Exit, Process, SkerryError, limits
from skerry.cli.output import complain

# As timeout(1) and the shell have them.
TIMED_OUT = 124
SKERRY_FAILED = 125
_STATUS_BY_REASON = {"PROGRAM_NOT_EXECUTABLE": 126, "PROGRAM_NOT_FOUND": 127}
_SIGKILL, _SIGPIPE = 9, 13


@contextmanager
def failing_apart() -> Iterator[None]:
    """Where the exit status is a command's, Skerry's own failures get statuses of their own."""
    try:
        yield
    except SkerryError as error:
        complain(error)
        raise typer.Exit(_STATUS_BY_REASON.get(error.reason, SKERRY_FAILED)) from None


def relay(process: Process, has_input: bool, timeout_seconds: float | None) -> int:
    """For a command that is this program's own, and ends if its output has nowhere to go."""
    try:
        result = process.communicate(
            read_stdin() if has_input else None,
            on_stdout=partial(write, 1),
            on_stderr=partial(write, 2),
        )
    except OSError as error:
        with suppress(SkerryError):
            process.kill()
        if isinstance(error, BrokenPipeError):
            return 128 + _SIGPIPE
        raise SkerryError(f"cannot pass on the command's input or output: {error}") from None
    return status_of(result, timeout_seconds)


def show_output(process: Process, follow: bool = True) -> None:
    for piece in process.output(follow=follow, on_gap=_report_gap):
        write(1 if piece.stream == "stdout" else 2, piece.data)


def status_of(exit: Exit, timeout_seconds: float | None = None) -> int:
    if exit.timed_out:
        length = f" of {timeout_seconds:g} s" if timeout_seconds else ""
        complain(f"the command was killed after its timeout{length}")
        return TIMED_OUT
    return exit.exit_code


def _report_gap(lost_bytes: int) -> None:
    complain(f"{lost_bytes} bytes of output are no longer kept, and are missing here")


class Signals:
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


def can_read_stdin() -> bool:
    """Reading the terminal from the background would stop this program."""
    if sys.stdin is None:
        return False
    try:
        os.read(0, 0)
        return not (os.isatty(0) and hasattr(os, "tcgetpgrp")) or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def read_stdin() -> Iterator[bytes]:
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


def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
