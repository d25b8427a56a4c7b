"""Joins this program's terminal to one in a sandbox, as ssh does."""

import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from skerry import Process, SkerryError, Terminal
from skerry.cli import streams
from skerry.cli.output import complain

# Reads of the keyboard that may wait for the sandbox to take them.
_MAX_WAITING_READS = 256


def own_size() -> Terminal:
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return Terminal(columns or 80, rows or 24)
    return Terminal()


def own_type() -> dict[str, str]:
    return {"TERM": os.environ["TERM"]} if os.environ.get("TERM") else {}


class Escapes:
    """At the start of a line, `~.` leaves and `~~` is one tilde."""

    def __init__(self) -> None:
        self.has_left = False
        self._is_at_start = True
        self._holds_tilde = False

    def filter(self, typed: bytes) -> bytes:
        passed = bytearray()
        for byte in typed:
            key = bytes([byte])
            if self._holds_tilde and key == b".":
                self.has_left = True
                break
            if self._holds_tilde:
                passed += key if key == b"~" else b"~" + key
                self._holds_tilde = False
            elif self._is_at_start and key == b"~":
                self._holds_tilde = True
            else:
                passed += key
            self._is_at_start = key in b"\r\n"
        return bytes(passed)


def interact(process: Process, *, hangs_up: bool) -> int:
    """Returns an exit status. With `hangs_up`, the command gets SIGHUP if this ends before it."""
    session = _Session(process)
    with ExitStack() as restore:
        restore.enter_context(_raw_mode())
        for number in (signal.SIGWINCH, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            restore.callback(signal.signal, number, signal.signal(number, session.on_signal))
        outcome = session.run()
    if isinstance(outcome, SkerryError):
        raise outcome
    if process.exit:
        return streams.status_of(process.exit)
    if hangs_up:
        # The sandbox may be out of reach, which is one reason to leave.
        hanging_up = _in_thread(lambda: process.signal(signal.SIGHUP), lambda _: None)
        hanging_up.join(3)
    elif outcome == 0:
        complain(f"left {process.id} running")
    return outcome


class _Session:
    """Each direction has a thread, so `~.` works however stuck the sandbox is."""

    def __init__(self, process: Process) -> None:
        self._process = process
        # Only this kind of queue may be used by a signal handler.
        self._outcomes: queue.SimpleQueue[int | SkerryError] = queue.SimpleQueue()
        self._resizes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._typed: queue.Queue[bytes] = queue.Queue(_MAX_WAITING_READS)

    def run(self) -> int | SkerryError:
        self._resizes.put(None)
        for work in (self._show, self._read_keys, self._send_keys, self._follow_size):
            _in_thread(work, self._on_failure)
        while True:
            # If a signal reaches another thread, its handler runs only when this one next wakes.
            with suppress(queue.Empty):
                return self._outcomes.get(timeout=0.2)

    def on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGWINCH:
            self._resizes.put(None)
        else:
            self._outcomes.put(128 + number)

    def _on_failure(self, error: Exception) -> None:
        self._outcomes.put(error if isinstance(error, SkerryError) else 128 + signal.SIGHUP)

    def _show(self) -> None:
        streams.show_output(self._process)
        self._outcomes.put(0)

    def _read_keys(self) -> None:
        escapes = Escapes()
        for typed in streams.read_stdin():
            keys = escapes.filter(typed)
            if escapes.has_left:
                self._outcomes.put(0)
                return
            self._typed.put(keys)
        self._outcomes.put(128 + signal.SIGHUP)

    def _send_keys(self) -> None:
        while True:
            # What was typed during one call goes together in the next.
            keys = [self._typed.get(), *(self._typed.get() for _ in range(self._typed.qsize()))]
            self._process.write(b"".join(keys))

    def _follow_size(self) -> None:
        while True:
            for _ in range(max(self._resizes.qsize(), 1)):
                self._resizes.get()
            self._process.resize(*own_size())


def _in_thread(
    work: Callable[[], object], on_failure: Callable[[Exception], object]
) -> threading.Thread:
    def guarded() -> None:
        try:
            work()
        except (SkerryError, OSError) as error:
            on_failure(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    return thread


@contextmanager
def _raw_mode() -> Iterator[None]:
    # Windows has neither, and can use the rest of the CLI.
    import termios
    import tty

    before = termios.tcgetattr(0)
    # The default would throw away what has been typed ahead.
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)
