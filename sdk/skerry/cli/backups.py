"""backup and restore. They use the settings of a control side, and need none to be running."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="FOLDER", resolve_path=True)]


@app.command()
def backup(folder: Folder) -> None:
    """Copy the database and the object store to a folder, or bring the copy there up to date."""
    from skerry_stack import backups

    count = asyncio.run(backups.make(folder))
    print(f"The backup is in {folder}; new objects: {count}. It has no keys.", file=sys.stderr)


@app.command()
def restore(folder: Folder) -> None:
    """Fill an empty database, and the object store, from a backup."""
    from skerry_stack import backups

    count = asyncio.run(backups.restore(folder))
    print(f"It is restored; objects copied: {count}. Start it with its keys.", file=sys.stderr)
