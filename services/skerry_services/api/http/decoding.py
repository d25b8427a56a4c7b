"""From JSON, a query and a path to a request.

protobuf's own parser takes much that it should not, such as any text for base64, and its errors
do not say what to do. So each value is checked here first.
"""

import base64
import difflib
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from skerry.errors import InvalidArgumentError, printable, quoted
from skerry_services.api.http import limits
from skerry_services.api.http.routes import Route

# The well-known types that JSON spells as a string, with an example of each.
SPELT_AS_TEXT = {
    "google.protobuf.Duration": "1.5s",
    "google.protobuf.Timestamp": "2030-01-31T12:00:00Z",
    "google.protobuf.FieldMask": "policy,idle",
}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BASE64 = re.compile(r"(?:[\w+/-]{4})*+(?:[\w+/-]{2}(?:==)?|[\w+/-]{3}=?)?", re.ASCII)
_IN_PARTS = "given in parts, each as FIELD.NAME=VALUE"
_TRUTHS = {"true": True, "1": True, "": True, "false": False, "0": False}


def to_request(route: Route, variables: Mapping[str, str], query: str, body: bytes) -> Any:
    """`variables` and `query` are still percent-encoded. The path wins over the rest."""
    kind, field = route.method.input_type, route.option.body
    values: dict[str, Any] = {}
    if body.strip():
        if not field:
            raise InvalidArgumentError(
                f"{route.option.route} takes no body; give its fields in the query"
            )
        given = load(body)
        values = _fields(kind, given if field == "*" else {field: given}, "")
    for pair in filter(None, query.replace("+", " ").split("&")):
        name, _, value = pair.partition("=")
        name = _text("the query", name)
        if name.endswith("]"):
            name = name[:-1].replace("[", ".", 1)
        _put(values, kind, name, value, replace=False)
    for name, value in variables.items():
        _put(values, kind, name, value, replace=True)
    for name in values.keys() & route.filled_by_raw_body:
        raise InvalidArgumentError(f"{name} comes from the body; take it out of the query")
    return _parse(route, values)


def from_json(route: Route, text: bytes) -> Any:
    return _parse(route, _fields(route.method.input_type, load(text), ""))


def too_large() -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the JSON is larger than {limits.MAX_JSON_BYTES} bytes; send large data as a file",
        "BODY_TOO_LARGE",
    )


def load(body: bytes) -> Any:
    try:
        text = body.decode("utf-8-sig")
        _check_size(_STRING.sub("", text))
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else printable(str(error), 200)
        raise InvalidArgumentError(f"the body is not JSON: {cause}", "BAD_JSON") from None


def is_map(field: FieldDescriptor) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def inner(field: FieldDescriptor) -> Descriptor | None:
    """The type of a field that JSON spells as an object with fixed names."""
    kind = field.message_type
    return None if kind is None or is_map(field) or kind.full_name in SPELT_AS_TEXT else kind


def map_value(field: FieldDescriptor) -> FieldDescriptor:
    assert field.message_type is not None
    return field.message_type.fields_by_name["value"]


def _check_size(skeleton: str) -> None:
    """Before parsing, which for a body full of tiny values would hold up every other caller."""
    if sum(map(skeleton.count, ",[]{}")) > limits.MAX_JSON_VALUES:
        raise InvalidArgumentError(
            f"the JSON has more than {limits.MAX_JSON_VALUES} commas and brackets", "OUT_OF_LIMITS"
        )
    depth = 0
    for bracket in re.findall(r"[][{}]", skeleton):
        depth += 1 if bracket in "[{" else -1
        if depth > limits.MAX_JSON_DEPTH:
            raise InvalidArgumentError(
                f"the JSON is nested more than {limits.MAX_JSON_DEPTH} deep", "OUT_OF_LIMITS"
            )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise _twice(name)
        values[name] = value
    return values


def _parse(route: Route, values: dict[str, Any]) -> Any:
    try:
        return json_format.ParseDict(values, route.request_type())
    except json_format.ParseError as error:
        raise InvalidArgumentError(printable(str(error), 300)) from None


def _field(kind: Descriptor, name: str, where: str) -> FieldDescriptor:
    for field in kind.fields:
        if name in (field.name, field.json_name):
            return field
    known = list(kind.fields_by_name)
    near = difflib.get_close_matches(name[:80], known, n=1)
    advice = f"did you mean {near[0]}?" if near else f"{kind.name} has {', '.join(known)}"
    raise InvalidArgumentError(
        f"there is no field {quoted(where + name)}; {advice}", "UNKNOWN_FIELD"
    )


def _fields(kind: Descriptor, given: Any, where: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise _wrong(where.removesuffix(".") or "the body", "a JSON object")
    values: dict[str, Any] = {}
    for name, value in given.items():
        field = _field(kind, name, where)
        path = where + field.name
        if field.name in values:
            raise _twice(path)
        if value is None:
            continue
        if is_map(field):
            if not isinstance(value, dict):
                raise _wrong(path, "a JSON object")
            of = map_value(field)
            value = {key: _one(of, each, f"{path}[{quoted(key)}]") for key, each in value.items()}
        elif field.is_repeated:
            if not isinstance(value, list):
                raise _wrong(path, "a list")
            value = [_one(field, each, f"{path}[{n}]") for n, each in enumerate(value)]
        else:
            value = _one(field, value, path)
        values[field.name] = value
    return values


def _one(field: FieldDescriptor, value: Any, path: str) -> Any:
    if kind := inner(field):
        return _fields(kind, value, f"{path}.")
    is_text = isinstance(value, str)
    if field.message_type:
        if not is_text:
            raise _wrong(path, f'a string like "{SPELT_AS_TEXT[field.message_type.full_name]}"')
        if field.message_type.name == "FieldMask":
            # Its JSON form takes only camel case, and every other name here may be the proto's own.
            return re.sub("_([a-z])", lambda match: match[1].upper(), value)
    elif field.enum_type:
        names = {each.name.lower(): each.name for each in field.enum_type.values}
        prefix = field.enum_type.values[0].name.lower().removesuffix("unspecified")
        short = {name.removeprefix(prefix): full for name, full in names.items()}
        if is_text and (found := (short | names).get(value.lower())):
            return found
        raise _wrong(path, f"one of {', '.join(list(names.values())[1:])}")
    elif field.type == field.TYPE_BYTES:
        if not (is_text and _BASE64.fullmatch(value)):
            raise _wrong(path, "base64")
    elif field.type == field.TYPE_STRING:
        if not is_text:
            raise _wrong(path, "a string")
    elif field.type == field.TYPE_BOOL:
        if not isinstance(value, bool):
            raise _wrong(path, "true or false")
    elif not re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?", str(value)):
        raise _wrong(path, "a number")
    return value


def _put(values: dict[str, Any], kind: Descriptor, path: str, text: str, replace: bool) -> None:
    """`path` is such as `filter.host`, or for a map `labels.team`."""
    name, dot, rest = path.partition(".")
    field = _field(kind, name, "")
    while dot and (nested := inner(field)) and not field.is_repeated:
        values, where = values.setdefault(field.name, {}), path.removesuffix(rest)
        name, dot, rest = rest.partition(".")
        field = _field(nested, name, where)
    if inner(field) or (is_map(field) and not dot):
        raise _wrong(path, "in the body" if field.is_repeated and inner(field) else _IN_PARTS)
    if dot and not is_map(field):
        raise InvalidArgumentError(f"there is no field {quoted(path)}", "UNKNOWN_FIELD")
    key = field.name
    if dot:
        values, key, field = values.setdefault(key, {}), rest, map_value(field)
    value = _one(field, _from_url(field, path, text), quoted(path))
    if field.is_repeated:
        values.setdefault(key, []).append(value)
    elif key in values and not replace:
        raise _twice(path)
    else:
        values[key] = value


def _from_url(field: FieldDescriptor, path: str, text: str) -> Any:
    if field.type == field.TYPE_BYTES:
        return base64.b64encode(_unquoted(text)).decode()
    value = _text(quoted(path), text)
    # For a file's mode, which would otherwise be misread in silence.
    if field.type == field.TYPE_INT32 and re.fullmatch("0o?[0-7]{1,10}", value):
        return int(value, 8)
    return _TRUTHS.get(value.lower(), value) if field.type == field.TYPE_BOOL else value


def _unquoted(text: str) -> bytes:
    return unquote_to_bytes(text.encode(errors="surrogateescape"))


def _text(what: str, encoded: str) -> str:
    try:
        return _unquoted(encoded).decode()
    except UnicodeError:
        raise _wrong(what, "UTF-8") from None


def _wrong(path: str, wanted: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{printable(path, 200)} must be {wanted}")


def _twice(path: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{quoted(path)} is given twice; keep one")
