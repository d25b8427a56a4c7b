"""A snapshot as the object store holds it.

Each of its files is a chain of layers, oldest first, and each layer is the pages that changed: an
index, and the packs that it lists. An object's key ends in its SHA-256, and the manifest's own is
in the database, so whatever is read back is verified. Indexes and packs are reached only through a
manifest, whose version is theirs too.
"""

import hashlib
from dataclasses import asdict, dataclass
from typing import Self

from skerry_common import formats

MAX_DEPTH = 16


@dataclass(frozen=True)
class Layer:
    # The instance that made it and the file's name. All its objects' keys begin with this.
    stem: str
    index_sha256: str
    pages: int
    # Whether it is a template's or a base snapshot's, which other sandboxes stand on too.
    is_shared: bool

    @property
    def instance(self) -> str:
        return self.stem.partition(".")[0]


@dataclass(frozen=True)
class File:
    size: int
    layers: list[Layer]

    def states(self) -> list[str]:
        """For each layer, a digest that fixes what the file holds once that layer is in."""
        chain, digests = hashlib.sha256(), []
        for layer in self.layers:
            chain.update(hashlib.sha256(layer.index_sha256.encode()).digest())
            digests.append(chain.hexdigest())
        return digests


@dataclass(frozen=True)
class Manifest:
    files: dict[str, File]
    # The stems of its shared ancestors. Kept whole, those need never be uploaded again.
    inherited: list[str]

    @classmethod
    def parse(cls, content: bytes, key: str) -> Self:
        fields = formats.STORED_MANIFEST.loads(content, f"object {key}")
        files = {
            name: File(file["size"], [Layer(**layer) for layer in file["layers"]])
            for name, file in fields["files"].items()
        }
        return cls(files, fields["inherited"])

    def serialize(self) -> bytes:
        return formats.STORED_MANIFEST.dumps(asdict(self))

    def stems(self, instance: str) -> set[str]:
        layers = (layer.stem for file in self.files.values() for layer in file.layers)
        return {manifest_stem(instance), *layers, *self.inherited}


def manifest_stem(instance: str) -> str:
    return f"{instance}.manifest"


def layers_to_merge(layers: list[Layer], new_pages: int) -> int:
    """How many from the top a new layer must take in, for its chain to stay within the limit.

    It goes on down while the next is not much larger than all that it has taken. So a page is
    uploaded again only a few times in all, however long the history grows.
    """
    merged = 0
    if len(layers) >= MAX_DEPTH:
        for layer in reversed(layers):
            if layer.is_shared or (merged and layer.pages > 2 * new_pages):
                break
            merged, new_pages = merged + 1, new_pages + layer.pages
    return merged
