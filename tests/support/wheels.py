"""Copies of the Python packages that the sealed world needs, as package indexes."""

import sys
from pathlib import Path

from packaging.utils import parse_wheel_filename

from skerry_services.api.builds import catalogue

REQUIREMENTS = catalogue.FOLDER / "code-interpreter-v1/requirements.txt"
_LOCK = Path(__file__).parents[2] / "requirements.lock"
_GUEST = (
    "--python-version=3.13",
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 42)),
    "--platform=manylinux2014_x86_64",
)


def build(builder):
    """What the code interpreter's template installs."""
    return _index(builder, "wheels", REQUIREMENTS, *_GUEST, "uv")


def build_locked(builder):
    """What Skerry itself installs."""
    return _index(builder, "locked-wheels", _LOCK)


def _index(builder, name, requirements, *more):
    def fill(folder):
        builder.progress.step("Copying Python packages for the sealed world")
        builder.run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
            *("--dest", folder / "files", "--requirement", requirements, *more),
        )
        for wheel in folder.glob("files/*.whl"):
            page = folder / "simple" / parse_wheel_filename(wheel.name)[0] / "index.html"
            page.parent.mkdir(parents=True)
            page.write_text(f'<!DOCTYPE html><a href="../../files/{wheel.name}">{wheel.name}</a>')

    return builder.cached(name, [requirements, sys.version], fill)


def host():
    """Where pip looks unless it is told otherwise."""
    from pip._internal.models.index import PyPI

    return PyPI.netloc
