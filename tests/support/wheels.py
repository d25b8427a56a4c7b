"""A copy of the Python packages that the code interpreter needs, for the sealed world to serve."""

import sys

from packaging.utils import parse_wheel_filename

from skerry_services.api.builds import catalogue

REQUIREMENTS = catalogue.FOLDER / "code-interpreter-v1/requirements.txt"
_GUEST = (
    "--python-version=3.13",
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 42)),
    "--platform=manylinux2014_x86_64",
)


def build(builder):
    """Returns a folder that is a package index."""

    def fill(folder):
        builder.progress.step("Copying Python packages for the sealed world")
        builder.run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *_GUEST),
            *("--dest", folder / "files", "--requirement", REQUIREMENTS, "uv"),
        )
        for wheel in folder.glob("files/*.whl"):
            page = folder / "simple" / parse_wheel_filename(wheel.name)[0] / "index.html"
            page.parent.mkdir(parents=True)
            page.write_text(f'<!DOCTYPE html><a href="/files/{wheel.name}">{wheel.name}</a>')

    return builder.cached("wheels", [REQUIREMENTS], fill)


def host():
    """Where pip looks unless it is told otherwise."""
    from pip._internal.models.index import PyPI

    return PyPI.netloc
