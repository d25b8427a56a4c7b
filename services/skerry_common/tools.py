"""Runs the system's programs."""

import subprocess
from pathlib import Path

from skerry.errors import FailedPreconditionError, SkerryError, printable


def run(*argv: str | Path, stdin: str = "") -> str:
    try:
        result = subprocess.run(argv, input=stdin, capture_output=True, errors="replace")
    except FileNotFoundError:
        raise FailedPreconditionError(
            f"{argv[0]} is not installed; `skerry doctor` names its package", "MISSING_PROGRAM"
        ) from None
    if result.returncode:
        raise SkerryError(f"{argv[0]} failed: {printable(result.stderr)}", "TOOL_FAILED")
    return result.stdout
