"""The `base` template's disk."""

import shutil
from pathlib import Path

from skerry_guest import wiring
from skerry_guest.recipe.builder import FILES, SUITE, Builder

DISK_MIB = 1024
_PACKAGES = (
    *("bash", "ca-certificates", "curl", "git", "sudo"),
    *("python3", "python3-pip", "python3-venv", "python-is-python3", "nodejs", "npm"),
    *("iproute2", "kmod", "less", "mount", "netbase", "passwd", "procps"),
)
_LEAN = (
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
)
_FILESYSTEM = (
    # meta_bg lets the mounted filesystem grow to any size without moving anything.
    *("-O", "meta_bg,^resize_inode", "-i", "16384", "-J", "size=32"),
    *("-E", "lazy_itable_init=1,lazy_journal_init=1"),
)


def build_base(builder: Builder) -> Path:
    """Returns a folder that holds `disk`."""
    hook = FILES / "customize-base"
    resolver = wiring.TRAFFIC.host_address

    def build(folder: Path) -> None:
        root = folder / "root"
        builder.progress.step(f"Installing Debian {SUITE} for the base template")
        builder.bootstrap(
            root,
            "apt",
            _PACKAGES,
            *_LEAN,
            '--customize-hook=sh "$SKERRY_HOOK" "$1"',
            env={"SKERRY_HOOK": str(hook), "SKERRY_GUEST_RESOLVER": resolver},
        )
        builder.progress.step("Packing the base template's disk")
        builder.pack(root, folder / "disk", DISK_MIB, *_FILESYSTEM)
        shutil.rmtree(root)

    inputs: list[str | Path] = [
        SUITE,
        str(DISK_MIB),
        resolver,
        hook,
        *_PACKAGES,
        *_LEAN,
        *_FILESYSTEM,
    ]
    return builder.cached("base", inputs, build)
