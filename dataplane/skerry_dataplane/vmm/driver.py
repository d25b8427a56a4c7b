"""What a VMM driver does. A driver holds no state per VM: all of that is in the jail."""

import re
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from skerry.errors import SkerryError
from skerry_dataplane.jail import Jail

# A panic or a reboot ends the VMM, which is how the node learns of it. Without `earlyprintk` one
# that comes before the console is up prints nothing. It follows `quiet`, or would print a banner.
KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet earlyprintk=ttyS0 panic=-1 pci=off i8042.nokbd i8042.noaux i8042.nomux"
)


class VmmError(SkerryError):
    def __init__(self, message: str) -> None:
        super().__init__(f"{message}; `sudo skerry doctor` on the node tests it", "VMM_FAILED")


class GuestPanicError(VmmError):
    pass


@dataclass(frozen=True)
class Shape:
    vcpus: int
    memory_mib: int


@dataclass(frozen=True)
class RateLimits:
    disk_bytes_per_second: int
    disk_operations_per_second: int
    network_bytes_per_second: int


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    inherited: tuple[int, ...] = ()


class Driver(Protocol):
    name: str
    # Two VMMs with the same fingerprint can load each other's snapshots.
    fingerprint: str
    # The rate limits that its snapshots carry with them, if they do.
    limits_in_snapshots: str
    # What the process may use beyond the guest's memory.
    overhead_mib: int

    def prepare(self, jail: Jail, shape: Shape, snapshot: Path | None, held: ExitStack) -> Launch:
        """Adds the VMM's own files to the jail, and says how to start it.

        This runs in a thread, inside the machine's network namespace. `held` is released once
        the process has started.
        """

    async def wait_until_started(self, jail: Jail) -> None:
        """Returns when the process takes commands."""

    async def boot(self, jail: Jail, shape: Shape) -> None: ...

    async def restore(self, jail: Jail) -> None:
        """Loads the snapshot given to `prepare`, and lets the guest run."""

    async def pause(self, jail: Jail) -> None: ...

    async def resume(self, jail: Jail) -> None: ...

    async def save(self, jail: Jail, shape: Shape, folder: Path) -> None:
        """Brings a paused guest's memory file up to date, and writes its devices into `folder`."""

    async def announce_size(self, jail: Jail, drive: str, size_bytes: int) -> None:
        """Tells the guest that a drive's file, named as in the jail, has grown."""

    async def connect(self, jail: Jail) -> socket.socket:
        """Opens a connection to the guest agent, or raises `OSError`."""


@runtime_checkable
class Ballooning(Protocol):
    """A driver whose guests do not hand back by themselves the memory that they have freed."""

    async def set_balloon(self, jail: Jail, size_mib: int) -> None: ...


def cpu_model() -> str:
    """A snapshot holds CPU state, which another model may not accept."""
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    model = re.findall(r"^(?:vendor_id|cpu family|model|stepping)\s*: (.*)$", first_cpu, re.M)
    return f"cpu {'/'.join(model)}"
