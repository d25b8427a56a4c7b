"""The OpenAPI document."""

from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from skerry._services import SERVICES
from skerry_services.api.http.comments import comment
from skerry_services.api.http.decoding import SPELT_AS_TEXT, inner, is_map, map_value
from skerry_services.api.http.resuming import continuation
from skerry_services.api.http.routes import ROUTES, Route

PATH = "/v1/openapi.json"

Json = dict[str, Any]

_TEXT: Json = {"type": "string"}
_RAW: Json = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_SCALARS: dict[int, Json] = {
    FieldDescriptor.CPPTYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.CPPTYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.CPPTYPE_UINT32: {"type": "integer", "format": "int64"},
    FieldDescriptor.CPPTYPE_INT64: {"type": "string", "format": "int64"},
    FieldDescriptor.CPPTYPE_UINT64: {"type": "string", "format": "uint64"},
    FieldDescriptor.CPPTYPE_FLOAT: {"type": "number"},
    FieldDescriptor.CPPTYPE_DOUBLE: {"type": "number"},
    FieldDescriptor.CPPTYPE_STRING: _TEXT,
}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties}


def _as_json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


@cache
def document() -> Json:
    schemas = {"Error": _object(error=_object(code=_TEXT, reason=_TEXT, message=_TEXT))}
    paths: Json = {}
    # OpenAPI has one spelling for a path, whichever field each of its methods fills from it.
    spellings: dict[str, Route] = {}
    for route in sorted(ROUTES, key=lambda each: len(each.path)):
        spelling = spellings.setdefault(route.shape, route)
        paths.setdefault(spelling.path, {})[route.verb.lower()] = _operation(
            route, spelling.variables, schemas
        )
    return {
        "openapi": "3.0.3",
        "info": {"title": "Skerry", "version": version("skerry")},
        "tags": [{"name": each.name, "description": comment(each.full_name)} for each in SERVICES],
        "paths": dict(sorted(paths.items())),
        "security": [{"key": []}],
        "components": {
            "schemas": dict(sorted(schemas.items())),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, names: list[str], schemas: Json) -> Json:
    method, option = route.method, route.option
    leaves = dict(_leaves(method.input_type, ""))
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _schema(leaves[path], schemas)}
        for name, path in zip(names, route.variables, strict=True)
    ]
    for path, field in leaves.items():
        is_in_body = option.body == "*" or path.partition(".")[0] == option.body
        if not (is_in_body or path in (*route.variables, *route.filled_by_raw_body)):
            parameters.append(_query_parameter(path, field, schemas))
    if method.server_streaming and continuation(route) and not option.raw_response:
        parameters.append({"name": "Last-Event-ID", "in": "header", "schema": _TEXT})
    failure = _as_json({"$ref": "#/components/schemas/Error"})
    operation = {
        "operationId": method.name,
        "tags": [method.containing_service.name],
        "description": comment(method.full_name),
        "parameters": parameters,
        "responses": {
            **_success(route, schemas),
            "default": {"description": "An error.", "content": failure},
        },
    }
    if option.raw_body and not route.is_socket:
        operation["requestBody"] = {"content": _RAW}
    elif option.body == "*":
        operation["requestBody"] = {"content": _as_json(_reference(method.input_type, schemas))}
    elif option.body:
        field = method.input_type.fields_by_name[option.body]
        operation["requestBody"] = {"content": _as_json(_schema(field, schemas))}
    return operation


def _query_parameter(path: str, field: FieldDescriptor, schemas: Json) -> Json:
    parameter = {"name": path, "in": "query", "description": comment(field.full_name)}
    if is_map(field):
        return parameter | {"style": "deepObject", "schema": _schema(field, schemas)}
    is_bytes = field.type == field.TYPE_BYTES
    return parameter | {"schema": _TEXT if is_bytes else _schema(field, schemas)}


def _success(route: Route, schemas: Json) -> Json:
    method = route.method
    schema = _reference(method.output_type, schemas)
    if route.is_socket:
        _reference(method.input_type, schemas)
        carried = f"{method.input_type.name} and {method.output_type.name}"
        return {"101": {"description": f"A WebSocket that carries {carried}."}}
    if route.option.raw_response:
        return {"200": {"description": "The bytes, as they are.", "content": _RAW}}
    if not method.server_streaming:
        return {"200": {"description": "Done.", "content": _as_json(schema)}}
    content = {"text/event-stream": {"schema": schema}}
    if route.has_bytes:
        content["text/plain"] = {"schema": _TEXT}
    return {"200": {"description": "Events. The schema is of each one's data.", "content": content}}


def _leaves(kind: Descriptor, prefix: str) -> Iterator[tuple[str, FieldDescriptor]]:
    """The fields that a URL can hold."""
    for field in kind.fields:
        if not (nested := inner(field)):
            yield prefix + field.name, field
        elif not field.is_repeated:
            yield from _leaves(nested, f"{prefix}{field.name}.")


def _reference(kind: Descriptor, schemas: Json) -> Json:
    name = kind.full_name.removeprefix(f"{kind.file.package}.")
    if name not in schemas:
        schemas[name] = {"type": "object", "description": comment(kind.full_name)}
        schemas[name]["properties"] = {
            field.name: _described(_schema(field, schemas), comment(field.full_name))
            for field in kind.fields
        }
    return {"$ref": f"#/components/schemas/{name}"}


def _described(schema: Json, text: str) -> Json:
    # Whatever stands beside a reference is ignored.
    return ({"allOf": [schema]} if "$ref" in schema else schema) | {"description": text}


def _schema(field: FieldDescriptor, schemas: Json) -> Json:
    if is_map(field):
        return {"type": "object", "additionalProperties": _schema(map_value(field), schemas)}
    if kind := inner(field):
        one = _reference(kind, schemas)
    elif field.message_type:
        one = _TEXT | {"example": SPELT_AS_TEXT[field.message_type.full_name]}
    elif field.enum_type:
        one = _TEXT | {"enum": list(field.enum_type.values_by_name)}
    elif field.type == field.TYPE_BYTES:
        one = _TEXT | {"format": "byte"}
    else:
        one = _SCALARS[field.cpp_type]
    return {"type": "array", "items": one} if field.is_repeated else one
