"""Checks of what a caller sends. Each error names the field, the value and the limit."""

import re
from collections.abc import Mapping

from skerry import limits
from skerry.errors import InvalidArgumentError, quoted
from skerry_common import ids, settings

NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{limits.MAX_NAME_LENGTH - 1}}}")
NAME_RULE = (
    f"up to {limits.MAX_NAME_LENGTH} letters, digits, '.', '_' and '-', beginning with a letter or "
    "digit"
)


def check_range(field: str, value: float, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise InvalidArgumentError(
            f"{field} cannot be {value}; choose from {lowest} to {highest}", "OUT_OF_LIMITS"
        )


def check_size(what: str, size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise InvalidArgumentError(
            f"{what} has {size} {unit}, and the limit is {limit}", "OUT_OF_LIMITS"
        )


def check_text(what: str, text: str, max_length: int) -> None:
    check_size(what, len(text), max_length, "characters")
    _check_no_nul(what, text)


def check_strings(what: str, strings: list[str], total_bytes: int) -> None:
    """For what is handed to exec, where each string also costs a pointer."""
    sizes = [len(string.encode()) for string in strings]
    check_size(f"one item of {what}", max(sizes, default=0), limits.MAX_STRING_BYTES)
    check_size(what, sum(sizes) + 9 * len(sizes), total_bytes)
    _check_no_nul(what, "".join(strings))


def check_env(env: Mapping[str, str]) -> None:
    check_strings("env", [f"{name}={value}" for name, value in env.items()], limits.MAX_ENV_BYTES)
    for name in env:
        if not name or "=" in name:
            raise InvalidArgumentError(
                f"{quoted(name)} cannot name a variable; give a name with no '=' in it"
            )


def check_request_id(request_id: str) -> None:
    check_text("request_id", request_id, limits.MAX_REQUEST_ID_LENGTH)


def check_name(name: str, id_prefix: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidArgumentError(f"name cannot be {quoted(name)}; use {NAME_RULE}")
    if ids.has_form(id_prefix, name):
        raise InvalidArgumentError(f"name cannot be {quoted(name)}, which reads as an id")


def check_node_name(name: str) -> str:
    """Returns it in lower case."""
    try:
        return settings.node_name(name)
    except ValueError as error:
        raise InvalidArgumentError(f"a node cannot be named {quoted(name)}: {error}") from None


def page_size(asked: int) -> int:
    if asked < 0:
        raise InvalidArgumentError(f"page_size cannot be {asked}; give 0 or more")
    return min(asked or limits.DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)


def _check_no_nul(what: str, text: str) -> None:
    if "\0" in text:
        raise InvalidArgumentError(f"{what} holds a NUL character; remove it")
