"""`skerry setup`: makes sure that the cache holds all that a node needs."""

import stat
from pathlib import Path

from skerry.errors import FailedPreconditionError
from skerry_common import files, formats
from skerry_common.installation import Installation
from skerry_common.layout import Layout
from skerry_common.settings import Settings
from skerry_guest.recipe.base import build_base
from skerry_guest.recipe.builder import Builder, BuildError, Progress
from skerry_guest.recipe.guest import build_guest
from skerry_stack import firecracker_release, identities, prerequisites

_STAMP = "home.json"


def prepare_home(layout: Layout) -> None:
    """Services and clients pass through the home. Everything in it guards itself."""
    home = layout.home
    if not home.exists():
        files.make_folder(home, 0o755)
    # `uid-base` marks a home as Skerry's, and so as one from which `scripts/uninstall` deletes.
    if not (home / "uid-base").exists():
        for name in ("clients", "doctor", _STAMP, "logs", "services"):
            if (home / name).exists():
                raise FailedPreconditionError(
                    f"{home} has a {name} that is not Skerry's; set SKERRY_HOME to a new folder"
                )
    stamp, current = home / _STAMP, formats.HOME.dumps({})
    if found := stamp.exists() and stamp.read_bytes():
        formats.HOME.loads(found, stamp)
    identities.uid_base(layout)
    if found != current:
        files.write_atomically(stamp, current, mode=0o644, durable=True)
    home.chmod(home.stat().st_mode | stat.S_IXGRP | stat.S_IXOTH)


def install(settings: Settings, vmm: str, progress: Progress) -> Installation:
    prepare_home(settings.layout)
    builder = Builder(
        settings.cache,
        progress,
        mirror=settings.debian_mirror,
        proxy=settings.proxy,
        # A node that was given a finished cache needs none of the tools.
        before_building=prerequisites.check_build_tools,
    )
    try:
        return Installation(
            vmm=vmm,
            firecracker_dir=str(_firecracker(settings, builder)) if vmm == "firecracker" else "",
            guest_image=build_guest(builder, settings.guest_kernel).name,
            base_image=build_base(builder).name,
            uid_base=identities.uid_base(settings.layout),
        )
    except BuildError as error:
        raise FailedPreconditionError(str(error), "BUILD_FAILED") from None


def _firecracker(settings: Settings, builder: Builder) -> Path:
    folder = settings.firecracker_dir
    if folder is None:
        return firecracker_release.install(builder, settings.firecracker_archive)
    for name in ("firecracker", "jailer"):
        if not (folder / name).is_file():
            raise FailedPreconditionError(f"{folder} has no {name}; correct firecracker_dir")
    return folder
