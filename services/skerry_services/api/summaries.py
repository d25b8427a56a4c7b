"""A request in a line, for the audit log.

Text is kept only from the fields that are listed here, so a new field leaks nothing. Of a map only
the keys are kept, and of bytes nothing.
"""

import json
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper
from google.protobuf.message import Message

from skerry._messages import enum_name
from skerry.v1.sandbox_pb2 import ForkSandboxResponse
from skerry_common.validation import NAME

_KEPT_TEXT = {
    *("id", "name", "organisation", "project", "node", "sandbox", "checkpoint", "volume", "ports"),
    *("template", "tag", "tags", "build", "image", "alias", "upload", "preview", "process"),
    *("argv", "shell", "user", "cwd", "path", "destination", "root", "paths"),
    *("allow", "deny", "hosts", "secrets", "internal_ranges"),
}
_MAX_VALUE_LENGTH = 512
_MAX_LENGTH = 800
_SHORT_LENGTH = 100
# More than a value has room for, so a list that is cut ends in dots too.
_MAX_ITEMS = 256


def sandbox_in(request: Any) -> str:
    """The id or name of the sandbox that a request is about, if any."""
    for field, value in request.ListFields():
        if field.name == "sandbox":
            text = value if isinstance(value, str) else value.id
            return text if NAME.fullmatch(text) else ""
        if isinstance(value, Message) and (inner := sandbox_in(value)):
            return inner
    return ""


def of_request(request: Message, sandbox_id: str) -> str:
    """Without the sandbox's id, which has a place of its own in a record."""
    words = [
        f"{name}={_clip(json.dumps(value, separators=(',', ':')), _MAX_VALUE_LENGTH)}"
        for name, value in _fields(request, "")
        if value != sandbox_id
    ]
    # So that no long value pushes out a short one, such as the user.
    if len(" ".join(words)) > _MAX_LENGTH:
        words.sort(key=lambda word: len(word) > _SHORT_LENGTH)
    return _clip(" ".join(words), _MAX_LENGTH)


def of_response(response: Any) -> str:
    """The id of what the call made or changed, or the ids of a fork's children."""
    made = response.sandboxes if isinstance(response, ForkSandboxResponse) else [response]
    listed = ",".join(filter(None, (getattr(each, "id", "") for each in made)))
    return listed and f"result={listed}"


def _fields(message: Message, prefix: str) -> Iterator[tuple[str, object]]:
    for field, value in message.ListFields():
        name, kind = prefix + field.name, field.message_type
        if kind and kind.GetOptions().map_entry:
            yield name, sorted(value)[:_MAX_ITEMS]
        elif kind and field.is_repeated:
            yield name, [dict(_fields(each, "")) for each in value[:_MAX_ITEMS]]
        elif kind:
            yield from _fields(value, f"{name}.")
        elif field.type == field.TYPE_BYTES:
            continue
        elif field.type != field.TYPE_STRING or field.name in _KEPT_TEXT:
            items = [
                _plain(field, v) for v in (value[:_MAX_ITEMS] if field.is_repeated else [value])
            ]
            yield name, items if field.is_repeated else items[0]


def _plain(field: FieldDescriptor, value: Any) -> object:
    if field.enum_type:
        return enum_name(EnumTypeWrapper(field.enum_type), value)
    return value[:_MAX_VALUE_LENGTH] if isinstance(value, str) else value


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
