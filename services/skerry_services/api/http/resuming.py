"""The ids of a stream's events, and how `Last-Event-ID` becomes the call that continues it."""

from functools import cache
from typing import Any

from skerry.errors import InvalidArgumentError, quoted
from skerry_services.api.http import decoding, encoding
from skerry_services.api.http.routes import ROUTES, Route

# The id of the event with which every stream ends.
END = "end"


@cache
def continuation(route: Route) -> Route | None:
    """A stream that starts something is continued by its sibling that only follows it."""
    if route.option.resume_field:
        return route
    for other in ROUTES:
        if other.option.resume_field and other.method.output_type == route.method.output_type:
            return other
    return None


class Position:
    """An id is a number, after the names that the continuing call needs and this one lacks.

    For RunProcess that is `PROCESS/OFFSET`. The names are learnt from the stream's first event.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._next = continuation(route)
        wanted = self._next.variables if self._next else []
        self._names = {name: "" for name in wanted if name not in route.variables}

    def resume(self, request: Any, last_id: str) -> tuple[Route, Any]:
        if self._next is None:
            raise InvalidArgumentError(
                f"{self._route.method.name} cannot be resumed; call it without Last-Event-ID",
                "BAD_EVENT_ID",
            )
        *names, number = last_id.split("/")
        is_number = number.isascii() and number.isdigit() and len(number) < 19
        if len(names) != len(self._names) or not (is_number and last_id.isascii()):
            raise InvalidArgumentError(
                f"Last-Event-ID cannot be {quoted(last_id)}; give an id from this stream",
                "BAD_EVENT_ID",
            )
        self._names = dict(zip(self._names, names, strict=True))
        if self._next is not self._route:
            shared = {name: getattr(request, name) for name in self._route.variables}
            request = self._next.request_type(**shared, **self._names)
        setattr(request, self._next.option.resume_field, int(number))
        return self._next, request

    def after(self, response: Any) -> str | None:
        if self._next is None:
            return None
        for name, known in self._names.items():
            self._names[name] = known or _find(response, name)
        field = self._next.option.resume_field
        if hasattr(response, field):
            number = getattr(response, field) + len(encoding.payload(response)[1])
        else:
            number = response.sequence
        return "/".join([*self._names.values(), str(number)])


def _find(message: Any, name: str) -> str:
    for field, value in message.ListFields():
        if field.name == name and isinstance(value, str):
            return value
        if decoding.inner(field) and not field.is_repeated and (found := _find(value, name)):
            return found
    return ""
