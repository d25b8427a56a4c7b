"""Between the agent's frames about files and the public messages. A frame is hostile."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from skerry import _paths, errors, limits
from skerry._messages import enum_name
from skerry._tree_order import TreeOrder
from skerry.v1 import file_pb2 as pb
from skerry_dataplane.calls import REFUSALS, number
from skerry_guest.protocol import Frame, Header, ProtocolError
from skerry_guest.stepping import MAX_ATTRIBUTES_BYTES, Batch, unpack

REFUSALS.update(
    FILE_NOT_FOUND=errors.NotFoundError,
    WATCH_NOT_FOUND=errors.NotFoundError,
    FILE_EXISTS=errors.AlreadyExistsError,
    FILE_ACCESS_DENIED=errors.PermissionDeniedError,
    NOT_A_FILE=errors.FailedPreconditionError,
    NOT_A_FOLDER=errors.FailedPreconditionError,
    FOLDER_NOT_EMPTY=errors.FailedPreconditionError,
    SANDBOX_DISK_FULL=errors.ResourceExhaustedError,
    TOO_MANY_FILE_CALLS=errors.ResourceExhaustedError,
    TOO_MANY_WATCHES=errors.ResourceExhaustedError,
    TRANSFER_LOST=errors.AbortedError,
    OUT_OF_LIMITS=errors.InvalidArgumentError,
    INVALID_ARGUMENT=errors.InvalidArgumentError,
)
_TYPES = {
    "file": pb.FILE_TYPE_FILE,
    "folder": pb.FILE_TYPE_FOLDER,
    "symlink": pb.FILE_TYPE_SYMLINK,
    "other": pb.FILE_TYPE_OTHER,
}
_TYPE_NAMES = {value: name for name, value in _TYPES.items()}
_KINDS = {enum_name(pb.FileEvent.Kind, kind): kind for kind in pb.FileEvent.Kind.values() if kind}
# A longest path, and a name in it.
_MAX_TEXT_LENGTH = limits.MAX_PATH_LENGTH + 256
# What a Timestamp can hold. A filesystem may hold more.
_FIRST_SECOND, _LAST_SECOND = -62_135_596_800, 253_402_300_799


def file_of(frame: Frame) -> pb.FileInfo:
    item = frame.header.get("file")
    if not isinstance(item, dict):
        raise ProtocolError("it described no file")
    return _file(item)


def page_of(frame: Frame, after: str, count: int) -> tuple[list[pb.FileInfo], str]:
    """Returns the files, and the name that the next page follows if there is one."""
    files, last = [_file(item) for item in unpack(frame)[0]], text(frame.header, "after")
    if len(files) > count:
        raise ProtocolError("it listed more than it was asked for")
    start, end = (name.encode(errors="surrogateescape") for name in (after, _paths.from_wire(last)))
    if last and not (files and start < end):
        raise ProtocolError("its listing does not advance")
    return files, last


def events_of(frame: Frame) -> list[pb.FileEvent]:
    return [
        pb.FileEvent(
            kind=_choice(item, "kind", _KINDS),
            path=text(item, "path"),
            old_path=text(item, "old_path"),
            is_folder=item.get("is_folder") is True,
        )
        for item in unpack(frame)[0]
    ]


def watch_of(frame: Frame) -> pb.Watch:
    events, has_more = events_of(frame), frame.header.get("has_more") is True
    if has_more and not events:
        raise ProtocolError("it promised more events, and gave none")
    id, path = text(frame.header, "watch"), text(frame.header, "path")
    return pb.Watch(id=id, path=path, events=events, has_more=has_more)


def attributes_bytes(attributes: Mapping[str, str]) -> int:
    return sum(len(f"{name}{value}".encode()) for name, value in attributes.items())


def download_of(frame: Frame, order: TreeOrder) -> pb.DownloadFilesResponse:
    response = pb.DownloadFilesResponse(pieces=_pieces(frame), total_bytes=number(frame, "total"))
    try:
        for piece in response.pieces:
            order.check(piece)
        if frame.header.get("done") is True:
            order.check_end()
    except errors.InvalidArgumentError as error:
        if error.reason == "BAD_TREE":
            raise ProtocolError(str(error)) from None
        raise
    return response


def _pieces(frame: Frame) -> Iterator[pb.TreePiece]:
    items, data = unpack(frame)
    for item in items:
        size = number(Frame(item), "size", below=len(data) + 1)
        yield pb.TreePiece(
            **_outline(item), data=bytes(data[:size]), continues=item.get("continues") is True
        )
        data = data[size:]


def steps_of(pieces: Iterable[pb.TreePiece], finish: bool, step_bytes: int) -> Iterator[Frame]:
    batch = Batch(step_bytes)
    for piece in pieces:
        data = piece.data
        has_time = piece.HasField("modify_time")
        item = {
            "path": _paths.from_wire(piece.path),
            "type": _TYPE_NAMES[piece.type],
            "mode": piece.mode,
            "modified_ns": piece.modify_time.seconds * 10**9 + piece.modify_time.nanos
            if has_time
            else None,
            "target": _paths.from_wire(piece.link_target),
        }
        for start in range(0, len(data) or 1, batch.item_bytes):
            if batch.is_full:
                yield batch.frame(finish=False)
                batch = Batch(step_bytes)
            part = data[start : start + batch.item_bytes]
            continues = piece.continues or start + len(part) < len(data)
            batch.add({**item, "size": len(part), "continues": continues}, part)
    yield batch.frame(finish=finish)


def text(item: Header, name: str) -> str:
    value = item.get(name, "")
    if isinstance(value, str) and len(value) <= _MAX_TEXT_LENGTH:
        try:
            return _paths.to_wire(value)
        except errors.InvalidArgumentError:
            pass
    raise ProtocolError(f"its {name} is not a valid name")


def _file(item: Header) -> pb.FileInfo:
    return pb.FileInfo(
        **_outline(item),
        size_bytes=number(Frame(item), "size", below=2**63),
        owner=text(item, "owner"),
        group=text(item, "group"),
        uid=number(Frame(item), "uid", below=2**32),
        gid=number(Frame(item), "gid", below=2**32),
        access_time=_time(item, "accessed_ns"),
        change_time=_time(item, "changed_ns"),
        resolved_path=text(item, "resolved_path"),
        resolved_type=_choice(item, "resolved_type", _TYPES)
        if "resolved_type" in item
        else pb.FILE_TYPE_UNSPECIFIED,
        attributes=_attributes(item),
    )


def _attributes(item: Header) -> dict[str, str]:
    found = item.get("attributes", {})
    if isinstance(found, dict) and all(isinstance(value, str) for value in found.values()):
        with suppress(UnicodeError):
            if attributes_bytes(found) <= MAX_ATTRIBUTES_BYTES:
                return found
    raise ProtocolError("its attributes are not a little text")


def _time(item: Header, name: str) -> Timestamp:
    if type(time_ns := item.get(name)) is not int:
        raise ProtocolError("its time is not a number")
    seconds, nanos = divmod(time_ns, 10**9)
    return Timestamp(seconds=max(_FIRST_SECOND, min(seconds, _LAST_SECOND)), nanos=nanos)


def _outline(item: Header) -> dict[str, Any]:
    return {
        "path": text(item, "path"),
        "type": _choice(item, "type", _TYPES),
        "mode": number(Frame(item), "mode", below=0o10000),
        "modify_time": _time(item, "modified_ns"),
        "link_target": text(item, "target"),
    }


def _choice(item: Header, name: str, choices: dict[str, Any]) -> Any:
    value = item.get(name)
    if not (isinstance(value, str) and value in choices):
        raise ProtocolError(f"its {name} is unknown")
    return choices[value]
