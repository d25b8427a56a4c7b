"""Between Python's values and protobuf's."""

from collections.abc import Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message

from skerry import errors
from skerry.v1.sandbox_pb2 import Policy

M = TypeVar("M", bound=Message)


def build(kind: type[M], **fields: Any) -> M:
    """Makes a request, and names the field if protobuf cannot hold its value."""
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
            raise errors.InvalidArgumentError(f"{name} is not valid: {cause}") from None
    return message


def as_list(items: str | Iterable[str] | None) -> list[str]:
    """A lone string is one item, and not a list of its letters."""
    return [items] if isinstance(items, str) else list(items or ())


def to_policy(allow: str | Iterable[str] | None, deny: str | Iterable[str] | None) -> Policy | None:
    """Nothing, if neither is given, which leaves it to the project. An empty list is given."""
    if allow is None and deny is None:
        return None
    return build(Policy, allow=as_list(allow), deny=as_list(deny))


def enum_name(enum: Any, number: int) -> str:
    """In lower case and without its prefix, such as `running`. A newer server's is `unknown`."""
    return (
        str(enum.Name(number)).partition("_")[2].lower() if number in enum.values() else "unknown"
    )


def enum_number(field: str, enum: Any, name: str) -> int:
    numbers: dict[str, int] = {enum_name(enum, each): each for each in enum.values() if each}
    spelt = str(name).strip().lower().replace("-", "_").replace("organization", "organisation")
    if spelt not in numbers:
        raise errors.InvalidArgumentError(
            f"{field} cannot be {errors.quoted(str(name))}; choose from {', '.join(numbers)}"
        )
    return numbers[spelt]
