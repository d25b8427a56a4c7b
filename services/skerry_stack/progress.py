"""Shows a long operation on standard error: live on a terminal, as plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from skerry.errors import printable

_QUIET_SECONDS = 5


class Steps:
    def __init__(self, live: Progress | None) -> None:
        self._live = live
        self._task = live.add_task("", visible=False) if live else None
        self._last_shown = time.monotonic()

    def step(self, title: str) -> None:
        self._print(f"==> {title}")
        if self._live and self._task is not None:
            self._live.reset(self._task, description="", visible=True)

    def detail(self, line: str) -> None:
        if self._live and self._task is not None:
            self._live.update(self._task, description=printable(line))
        elif time.monotonic() - self._last_shown > _QUIET_SECONDS:
            self._print(f"    {printable(line, 120)}")

    def _print(self, line: str) -> None:
        self._last_shown = time.monotonic()
        print(line, file=sys.stderr, flush=True)


@contextmanager
def showing_steps() -> Iterator[Steps]:
    if not sys.stderr.isatty():
        yield Steps(None)
        return
    detail = TextColumn(
        "{task.description}", style="dim", markup=False, table_column=Column(no_wrap=True, ratio=1)
    )
    columns = (SpinnerColumn(), TimeElapsedColumn(), detail)
    with Progress(
        *columns, console=Console(stderr=True), transient=True, expand=True, redirect_stdout=False
    ) as live:
        yield Steps(live)
