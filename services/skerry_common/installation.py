"""What `skerry setup` prepared for a node, as its services read it."""

from dataclasses import asdict, dataclass
from typing import Self

from skerry_common import formats
from skerry_common.files import write_atomically
from skerry_common.layout import Layout

# Within a stack's block of 65,536 uids, services take the low ones and each VM one of the rest.
UID_BLOCK = 65_536
FIRST_MACHINE_UID = 1000


@dataclass(frozen=True)
class Installation:
    vmm: str
    # The folder with `firecracker` and `jailer`. Empty for QEMU.
    firecracker_dir: str
    guest_image: str
    base_image: str
    uid_base: int

    @classmethod
    def read(cls, layout: Layout) -> Self:
        path = layout.runtime / "installation.json"
        return cls(**formats.INSTALLATION.loads(path.read_bytes(), path))

    def write(self, layout: Layout) -> None:
        content = formats.INSTALLATION.dumps(asdict(self))
        write_atomically(layout.runtime / "installation.json", content, mode=0o644)
