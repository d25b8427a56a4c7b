"""Where one stack keeps everything."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from skerry import limits
from skerry_common.ids import checked

# What a VM writes. In a machine's subvolume and in a snapshot's, they have these names.
DISK, MEMORY = "disk", "memory"
VOLUMES = tuple(f"volume{slot}" for slot in range(limits.MAX_VOLUMES))
LIVE_FILES = (DISK, MEMORY, *VOLUMES)
# A snapshot's subvolume, in its folder. The rest lies beside it, where jails can hard-link it.
FROZEN = "frozen"
# The snapshots that users took. Those with any other prefix, and images, many sandboxes stand on.
SNAPSHOT_PREFIX = "snp"


def file_in(folder: Path, name: str) -> Path:
    """`folder` is a snapshot's or an image's."""
    is_frozen = name in LIVE_FILES and (folder / FROZEN).exists()
    return folder / FROZEN / name if is_frozen else folder / name


@dataclass(frozen=True)
class Layout:
    home: Path

    @cached_property
    def stack_name(self) -> str:
        """Keeps this stack's sockets, namespaces and cgroups apart from another's."""
        return f"skerry-{hashlib.sha256(bytes(self.home)).hexdigest()[:12]}"

    @property
    def runtime(self) -> Path:
        """Gone after a reboot, as it should be, and short enough for a socket's 108 bytes."""
        return Path("/run", self.stack_name)

    def socket(self, endpoint: str) -> Path:
        return self.runtime / endpoint / "grpc.sock"

    def address(self, endpoint: str) -> str:
        return f"unix:{self.socket(endpoint)}"

    def state(self, service: str) -> Path:
        """The folder that only this service can open."""
        return self.home / "services" / service

    @property
    def joined(self) -> Path:
        """A remote node's keys and tokens. Once it is here, a plain `skerry up` joins again."""
        return self.home / "joined.json"

    @property
    def doctor(self) -> "Layout":
        """Where `skerry doctor` works, apart from a stack that may be running."""
        return Layout(self.home / "doctor")

    @property
    def logs(self) -> Path:
        return self.home / "logs"

    @property
    def namespaces(self) -> Path:
        return self.runtime / "namespaces"

    def namespace(self, machine_id: str) -> Path:
        return self.namespaces / checked(machine_id)

    @property
    def pool(self) -> Path:
        """One btrfs mount, because reflinks do not cross mounts."""
        return self.home / "pool"

    @property
    def jails(self) -> Path:
        return self.pool / "jails"

    def image(self, image: str) -> Path:
        return self.pool / "images" / checked(image)

    def live(self, machine_id: str) -> Path:
        """The machine's subvolume."""
        return self.pool / "disks" / checked(machine_id)

    def disk(self, machine_id: str) -> Path:
        return self.live(machine_id) / DISK

    def saved(self, machine_id: str) -> Path:
        """Where the data plane leaves a machine's snapshot for the volume service to commit."""
        return self.pool / "saved" / checked(machine_id)

    def snapshot(self, snapshot_id: str) -> Path:
        return self.pool / "snapshots" / checked(snapshot_id)
