"""From responses and errors to JSON."""

import json
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from skerry.errors import SkerryError

# As in google.rpc.Code. Any other code is 500.
_STATUS_BY_CODE = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "OUT_OF_RANGE": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_STATUS_BY_REASON = {
    "WRONG_VERB": 405,
    "BODY_TOO_SLOW": 408,
    "BODY_TOO_LARGE": 413,
    "UNSUPPORTED_BODY": 415,
    "WEBSOCKET_NEEDED": 426,
}


def to_fields(message: Message) -> dict[str, Any]:
    """With the protos' own names, and with defaults, so that an exit code of 0 is there to read."""
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def to_line(fields: object) -> str:
    """In ASCII, so that nothing in it can end an event or drive a terminal."""
    return json.dumps(fields)


def status_of(error: SkerryError) -> int:
    return _STATUS_BY_REASON.get(error.reason) or _STATUS_BY_CODE.get(error.code.name, 500)


def describe(error: SkerryError) -> dict[str, Any]:
    return {"error": {"code": error.code.name, "reason": error.reason, "message": str(error)}}


def payload(message: Message) -> tuple[str, bytes]:
    """The name and value of a message's bytes field, if it has one that is set."""
    for field, value in message.ListFields():
        if isinstance(value, bytes):
            return field.name, value
    return "", b""
