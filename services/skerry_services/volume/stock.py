"""Which layers of a stored snapshot a node has already.

A file is a chain of layers, and the node has a chain if it has the file that the chain gives. That
is so where it holds the snapshot or image that made the chain's last layer. And a fetch keeps a
reflink of the file as it was after each layer on the way, for the next snapshot that stands on the
same template or checkpoint. Those lie in the folder of each snapshot that needs them, as hard
links, so they go with the last of these.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from skerry_common import files
from skerry_common.layout import DISK, LIVE_FILES, file_in
from skerry_services.volume.manifests import File, Manifest
from skerry_services.volume.pool import KEPT_LAYERS


@dataclass(frozen=True)
class Stock:
    folders_by_instance: Mapping[str, Path]
    kept_by_state: Mapping[str, Path]

    @classmethod
    def of(cls, snapshots: Iterable[Path]) -> Self:
        """Only what those keep."""
        kept = (path for folder in snapshots for path in folder.glob(f"{KEPT_LAYERS}/*"))
        return cls({}, {path.name: path for path in kept})

    def sources(self, name: str, file: File) -> Iterator[tuple[int, Path]]:
        """Files that stand for that many of its layers, the one that stands for most first."""
        for count, state in reversed(list(enumerate(file.states(), start=1))):
            if folder := self.folders_by_instance.get(file.layers[count - 1].instance):
                yield count, file_in(folder, name)
            if state in self.kept_by_state:
                yield count, self.kept_by_state[state]

    def first_lacked(self, manifest: Manifest) -> str | None:
        """Of its disk's layers. Snapshots that lack any in common lack this one in common."""
        if (disk := manifest.files.get(DISK)) is None:
            return None
        had = next((count for count, _ in self.sources(DISK, disk)), 0)
        return next(iter(disk.states()[had:]), None)

    def pass_on(self, manifest: Manifest, folder: Path) -> None:
        """Gives a new snapshot whichever kept layers it stands on."""
        (folder / KEPT_LAYERS).mkdir(mode=0o700, exist_ok=True)
        for state in {state for file in manifest.files.values() for state in file.states()}:
            if source := self.kept_by_state.get(state):
                with suppress(FileNotFoundError, FileExistsError):
                    (folder / KEPT_LAYERS / state).hardlink_to(source)


def keep(path: Path, folder: Path, state: str) -> None:
    """A snapshot's live files are in its subvolume, which no hard link can leave."""
    with suppress(FileExistsError):
        if path.name in LIVE_FILES:
            files.reflink(path, folder / KEPT_LAYERS / state, mode=0o400)
        else:
            (folder / KEPT_LAYERS / state).hardlink_to(path)
