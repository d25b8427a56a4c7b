"""The node's own record of its sandboxes, one file each. It is all that a restart has to go on."""

from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from pathlib import Path

from skerry.errors import DataLossError
from skerry_common import files, formats, ids
from skerry_common.layout import Layout


class Phase(StrEnum):
    # It has no sandbox yet.
    SLOT = auto()
    STARTING = auto()
    # Starting from a disk that is its only copy, and so must outlast a failure.
    REBOOTING = auto()
    RUNNING = auto()
    # Its VM has ended, and its jail and namespace are yet to be removed.
    FAILING = auto()
    FAILED = auto()
    REMOVING = auto()


@dataclass(frozen=True)
class Manifest:
    id: str
    generation: int
    memory_mib: int
    phase: Phase
    failure: str = ""


class Manifests:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self._all = {path.stem: _read(path) for path in folder.glob("*.json")}

    def get(self, id: str) -> Manifest | None:
        return self._all.get(id)

    def in_phase(self, *phases: Phase) -> list[Manifest]:
        return [manifest for manifest in self._all.values() if manifest.phase in phases]

    def put(self, manifest: Manifest) -> None:
        """Not flushed: a power cut ends every VM, and the controller knows which disks exist."""
        self._all[ids.checked(manifest.id)] = manifest
        content = formats.NODE_MANIFEST.dumps(asdict(manifest))
        files.write_atomically(self._folder / f"{manifest.id}.json", content)

    def remove(self, id: str) -> None:
        (self._folder / f"{ids.checked(id)}.json").unlink(missing_ok=True)
        self._all.pop(id, None)


def is_expendable(layout: Layout, id: str) -> bool:
    """Whether nobody would miss that machine. The vm service need not be running."""
    try:
        return _read(folder_in(layout) / f"{id}.json").phase in (Phase.SLOT, Phase.REMOVING)
    except FileNotFoundError:
        return False


def folder_in(layout: Layout) -> Path:
    return layout.state("vm") / "sandboxes"


def _read(path: Path) -> Manifest:
    try:
        fields = formats.NODE_MANIFEST.loads(path.read_bytes(), path)
    except DataLossError:
        # Generation 0 is no placement's, which tells the controller that this is all that is known.
        return Manifest(path.stem, 0, 0, Phase.FAILING, "its node lost power")
    return Manifest(**{**fields, "phase": Phase(fields["phase"])})
