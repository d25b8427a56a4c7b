"""Stacks that share nothing with the user's but the image cache, and are removed after use."""

import fcntl
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from skerry import config
from skerry.errors import SkerryError
from skerry_common import files
from skerry_common import settings as settings_file
from skerry_common.layout import Layout
from skerry_common.settings import Settings
from skerry_stack import operations
from skerry_stack.install import prepare_home

# For a measure that a refill would disturb, or in which a create stands for a whole restore.
NO_POOLS = {"warm_slots": 0, "spare_vmms": 0}
_PREFIX = "skerry-bench-"
# How the user's VMs are built and run. Any other setting could lead to the user's own data.
_INHERITED = {
    "vmm",
    "disk_mib_per_second",
    "disk_operations_per_second",
    "network_mib_per_second",
    "firecracker_archive",
    "firecracker_dir",
    "guest_kernel",
    "debian_mirror",
    "proxy",
}


@dataclass(frozen=True)
class OwnStack:
    layout: Layout
    environment: Mapping[str, str]

    @property
    def connection(self) -> config.Connection:
        return config.Connection(**config.read_toml(config.client_file(self.layout.home, 0)))

    def become_default(self) -> None:
        """From now on, a client that this process makes with no arguments is one of this stack."""
        os.environ.update(SKERRY_URL=self.connection.url, SKERRY_API_KEY=self.connection.api_key)

    def skerry(self, *arguments: str) -> float:
        """Returns the seconds that the command took."""
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-P", "-m", "skerry.cli", *arguments],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            # Ctrl-C is for this process, which then takes things down in order.
            start_new_session=True,
        )
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2].removeprefix("skerry: ")
            raise SkerryError(f"`skerry {arguments[0]}` failed in a temporary home: {cause}")
        return time.perf_counter() - started


@contextmanager
def own_stack(*options: str, **settings: object) -> Iterator[OwnStack]:
    """`options` are for `up`. It listens on loopback, and other settings have their defaults."""
    users = settings_file.load()
    with ExitStack() as held:
        layout = held.enter_context(temporary_home(users))
        for name in ("api_listen", "http_listen", "preview_listen", "e2b_listen"):
            settings[name] = held.enter_context(reserved_address())
        stack = OwnStack(layout, environment(users, os.environ, home=layout.home, **settings))
        stack.skerry("up", "--detach", *options)
        yield stack


def environment(users: Settings, present: Mapping[str, str], **settings: object) -> dict[str, str]:
    inherited = users.model_dump(include=_INHERITED, exclude_none=True)
    values = {**inherited, "cache_dir": users.cache, **settings}
    return {
        **{k: v for k, v in present.items() if not k.upper().startswith(("SKERRY_", "OTEL_"))},
        **{f"SKERRY_{name.upper()}": str(value) for name, value in values.items()},
    }


@contextmanager
def reserved_address() -> Iterator[str]:
    """While a port is bound, the kernel hands it to nobody else. A server can still ask for it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextmanager
def temporary_home(users: Settings) -> Iterator[Layout]:
    home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parent(users)))
    with _owning(home):
        try:
            prepare_home(Layout(home))
            yield Layout(home)
        finally:
            _remove(home)


def remove_abandoned(users: Settings) -> None:
    """A run that was killed outright has left its stacks running."""
    # A home has this file only once its maker holds the lock.
    for mark in _parent(users).glob(f"{_PREFIX}*/uid-base"):
        with suppress(BlockingIOError, FileNotFoundError):
            if mark.parent.lstat().st_uid == 0 and not mark.parent.is_symlink():
                with _owning(mark.parent):
                    _remove(mark.parent)


def _parent(users: Settings) -> Path:
    """The user's home if there is one, so that the same disk is measured."""
    return users.home if users.home.is_dir() else config.absolute("/var/tmp")


@contextmanager
def _owning(home: Path) -> Iterator[None]:
    descriptor = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove(home: Path) -> None:
    operations.stop(Layout(home))
    files.remove_tree(home)
