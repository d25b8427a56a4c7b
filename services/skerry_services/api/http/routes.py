"""Which method a request means. Everything here is read from the methods' `(http)` options."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from skerry._services import METHODS
from skerry.v1 import http_pb2

FINISH = "finish"
_VARIABLE = re.compile(r"\{([^}]+)\}")


@dataclass(frozen=True)
class Route:
    method: MethodDescriptor

    @cached_property
    def option(self) -> http_pb2.HttpRoute:
        options: Any = self.method.GetOptions()
        option: http_pb2.HttpRoute = options.Extensions[http_pb2.http]
        return option

    @property
    def verb(self) -> str:
        return self.option.route.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.option.route.partition(" ")[2]

    @cached_property
    def variables(self) -> list[str]:
        return _VARIABLE.findall(self.path)

    @cached_property
    def shape(self) -> str:
        """The path without its variables' names."""
        return _VARIABLE.sub("{}", self.path)

    @property
    def is_socket(self) -> bool:
        return self.method.client_streaming and self.method.server_streaming and self.verb == "GET"

    @property
    def filled_by_raw_body(self) -> list[str]:
        """Its field, and the one that says the body is whole, if the method has that."""
        names = (self.option.raw_body, FINISH) if self.option.raw_body else ()
        return [name for name in names if name in self.method.input_type.fields_by_name]

    @property
    def has_bytes(self) -> bool:
        return any(field.type == field.TYPE_BYTES for field in self.method.output_type.fields)

    @property
    def request_type(self) -> Any:
        return GetMessageClass(self.method.input_type)

    @property
    def response_type(self) -> Any:
        return GetMessageClass(self.method.output_type)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("([^/]+)".join(map(re.escape, self.shape.split("{}"))))


# The more that a path spells out, the earlier it is tried. A name may so have a colon in it, as in
# `NAME:TAG`, and `{sandbox}` still does not swallow `:pause`.
ROUTES = sorted(map(Route, METHODS.values()), key=lambda route: -len(route.shape))


def matching(raw_path: str) -> Iterator[tuple[Route, dict[str, str]]]:
    """For each verb, the best route that fits, with its variables, still percent-encoded."""
    verbs = set()
    for route in ROUTES:
        if route.verb not in verbs and (match := route.pattern.fullmatch(raw_path)):
            verbs.add(route.verb)
            yield route, dict(zip(route.variables, match.groups(), strict=True))
