"""`skerry cp`, and the copies that a create makes for `--copy`."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from skerry import Client, Sandbox, errors
from skerry._packing import check_source
from skerry.cli.output import complain
from skerry.errors import InvalidArgumentError, printable, quoted
from skerry.file_info import Copied

app = typer.Typer()

_REMOTE = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]*):(.*)", re.DOTALL)


@app.command()
def cp(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="SRC... DST", help="One side is ID:PATH. The other may be -."),
    ],
    user: Annotated[str | None, typer.Option("--user", "-u", help="Act as this user.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    # People type it out of habit.
    _: Annotated[bool, typer.Option("-r", "-R", "--recursive", hidden=True)] = False,
) -> None:
    """Copy files and folders into or out of a sandbox.

    As with cp, they go inside DST if that is a folder, and SRC/. means what SRC holds.
    """
    name, sources, destination, is_upload = _sides(paths)
    if "-" in (sources if is_upload else [destination]):
        _pipe(name, sources, destination, is_upload, user)
        return
    for source in sources if is_upload else ():
        _check_local(source)
    sandbox = Client().get(name)
    if _is_folder(sandbox, destination, user) if is_upload else Path(destination).is_dir():
        destination = _inside(destination)
    if len(sources) > 1 and not destination.endswith("/"):
        raise InvalidArgumentError(
            f"{quoted(destination)} is not a folder; end it with a slash to have one made"
        )
    copy = sandbox.files.upload if is_upload else sandbox.files.download
    for source in sources:
        with _progress(source, quiet) as on_progress:
            copied = copy(source, destination, user=user, on_progress=on_progress)
        _warn_of_skipped(copied)


def plan_copies(pairs: list[str]) -> Callable[[Sandbox], None]:
    """Checks each `--copy SRC:DST` before a sandbox is made, and returns what carries them out."""
    copies = []
    for pair in pairs:
        source, _, destination = pair.rpartition(":")
        if not (source and destination):
            raise InvalidArgumentError(
                f"--copy cannot be {quoted(pair)}; give SRC:DST, such as .:/app"
            )
        # A shell leaves the tilde of --copy=~/x as it is.
        source = os.path.expanduser(source)  # noqa: PTH111
        _check_local(source)
        copies.append((source, destination))

    def carry_out(sandbox: Sandbox) -> None:
        for source, destination in copies:
            if Path(source).is_dir():
                source += "/."
            elif _is_folder(sandbox, destination, "root" if destination.startswith("/") else None):
                destination = _inside(destination)
            with _progress(source.removesuffix("/."), quiet=False) as on_progress:
                # An image's user can seldom make a folder such as /app.
                copied = sandbox.files.upload(
                    source, destination, override_permissions=True, on_progress=on_progress
                )
            _warn_of_skipped(copied)

    return carry_out


def _sides(paths: list[str]) -> tuple[str, list[str], str, bool]:
    """Returns the sandbox, the sources, the destination, and whether that is in the sandbox."""
    matches = [_REMOTE.fullmatch(path) for path in paths]
    *names, last = (match and match[1] for match in matches)
    name = last or (names[0] if names else None)
    if not name or set(names) != {None if last else name}:
        raise InvalidArgumentError(
            "give SRC... ID:DST or ID:SRC... DST; start a local path that has a colon with ./"
        )
    *sources, destination = (
        match[2] or "." if match else path for match, path in zip(matches, paths, strict=True)
    )
    if not (destination and all(sources)):
        raise InvalidArgumentError("a path is empty; give . for the current folder")
    return name, sources, destination, bool(last)


def _pipe(
    name: str, sources: list[str], destination: str, is_upload: bool, user: str | None
) -> None:
    if is_upload and len(sources) > 1:
        raise InvalidArgumentError("- cannot be copied together with other sources")
    files = Client().get(name).files
    if is_upload:
        # The buffered reader has a lock, which would be held at exit if the write failed early.
        files.write(destination, io.FileIO(sys.stdin.fileno(), closefd=False), user=user)
        return
    for source in sources:
        sys.stdout.buffer.writelines(files.stream(source, user=user))


def _check_local(source: str) -> None:
    try:
        check_source(Path(source))
    except OSError as error:
        raise InvalidArgumentError(f"cannot copy {quoted(source)}: {error.strerror}") from None


def _inside(folder: str) -> str:
    return f"{folder.rstrip('/')}/"


def _is_folder(sandbox: Sandbox, path: str, user: str | None) -> bool:
    try:
        return sandbox.files.stat(path, follow_links=True, user=user).type == "folder"
    except errors.NotFoundError:
        return False


@contextmanager
def _progress(label: str, quiet: bool) -> Iterator[Callable[[Copied], None] | None]:
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TextColumn("{task.fields[files]}"),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label[-30:]), total=None, files="")
        yield lambda copied: bar.update(
            task,
            completed=copied.size_bytes,
            total=max(copied.total_bytes, copied.size_bytes),
            files=f"{copied.files} file{'' if copied.files == 1 else 's'}",
        )


def _warn_of_skipped(copied: Copied) -> None:
    if count := copied.skipped_count:
        more = f" and {count - 3} more" if count > 3 else ""
        names = ", ".join(map(quoted, copied.skipped[:3]))
        complain(f"left out {names}{more}, as FIFOs, sockets and devices are not copied")
