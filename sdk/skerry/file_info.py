"""What calls about files return. `protos/skerry/v1/file.proto` describes each field."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from skerry._messages import enum_name
from skerry._paths import from_wire
from skerry.v1 import file_pb2 as pb

_MAX_SKIPPED_NAMES = 100


@dataclass(frozen=True)
class FileInfo:
    path: str
    # One of `file`, `folder`, `symlink` and `other`.
    type: str
    size_bytes: int
    mode: int
    owner: str
    group: str
    modify_time: datetime
    link_target: str | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @classmethod
    def from_message(cls, message: pb.FileInfo) -> Self:
        return cls(
            path=from_wire(message.path),
            type=enum_name(pb.FileType, message.type).removeprefix("type_"),
            size_bytes=message.size_bytes,
            mode=message.mode,
            owner=message.owner,
            group=message.group,
            modify_time=message.modify_time.ToDatetime(UTC),
            link_target=from_wire(message.link_target) or None,
        )


@dataclass(frozen=True)
class FileEvent:
    # One of `created`, `written`, `removed`, `moved`, `attributes` and `overflow`.
    kind: str
    path: str
    old_path: str | None
    is_folder: bool

    @classmethod
    def from_message(cls, message: pb.FileEvent) -> Self:
        return cls(
            kind=enum_name(pb.FileEvent.Kind, message.kind),
            path=from_wire(message.path),
            old_path=from_wire(message.old_path) or None,
            is_folder=message.is_folder,
        )


@dataclass
class Copied:
    """How far an upload or a download has come."""

    files: int = 0
    size_bytes: int = 0
    # Known only to a copy with `on_progress`.
    total_bytes: int = 0
    # FIFOs, sockets and devices are left out. These are the first of them, and their number.
    skipped: list[str] = field(default_factory=list)
    skipped_count: int = 0

    def count(self, piece: pb.TreePiece) -> None:
        if piece.type == pb.FILE_TYPE_FILE:
            self.files += not piece.continues
            self.size_bytes += len(piece.data)
        elif piece.type == pb.FILE_TYPE_OTHER:
            self.skipped_count += 1
            if len(self.skipped) < _MAX_SKIPPED_NAMES:
                self.skipped.append(from_wire(piece.path))
