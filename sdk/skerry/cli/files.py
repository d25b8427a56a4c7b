from collections.abc import Callable

import typer

from skerry import Sandbox

app = typer.Typer()


def read_env_files(paths: list[str]) -> dict[str, str]:
    return {}


def plan_copies(pairs: list[str]) -> Callable[[Sandbox], None]:
    """Checks each `--copy SRC:DST` before a sandbox is made, and returns what carries them out."""
    return lambda sandbox: None
