"""Options that several commands share, and the spellings that people type into them."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Annotated, Any, Concatenate, TypeVar

from typer import Argument, Option

from skerry.errors import InvalidArgumentError, quoted

G = TypeVar("G")

_MIB_PER_UNIT = {"": 1, "m": 1, "g": 1024, "t": 1024 * 1024}
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})"

SandboxName = Annotated[str, Argument(metavar="ID", help="A sandbox's id or name.")]
OnlySandbox = Annotated[str | None, Argument(metavar="[ID]", help="Only this one's.")]
Limit = Annotated[int, Option("--limit", "-n", help="How many, or 0 for all.")]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on with new ones.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Project = Annotated[
    str | None, Option("--project", "-p", metavar="[ORG/]NAME", help="A project, or its id.")
]
Name = Annotated[str | None, Option(help="A name that works wherever the id does.")]
Template = Annotated[str | None, Option(help="The template to start from. [default: base]")]
Cold = Annotated[
    bool, Option("--cold", help="Boot from the checkpoint's disk, without its memory.")
]
Vcpus = Annotated[int | None, Option("--vcpus", "--cpus", help="Virtual CPUs. [default: 1]")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="Such as 2G. [default: 512M]")]
Disk = Annotated[str | None, Option(metavar="SIZE", help="Such as 20G. [default: 8G]")]
Env = Annotated[
    list[str] | None,
    Option("--env", "-e", metavar="K=V", help="Set a variable, or with K alone pass it on."),
]
Labels = Annotated[list[str] | None, Option("--label", "-l", metavar="K=V", help="A label.")]
Allow = Annotated[
    list[str] | None,
    Option(
        "--allow", "-a", metavar="RULE", help="What it may reach: HOST[:PORT], @PROFILE or '*'."
    ),
]
Deny = Annotated[
    list[str] | None, Option("--deny", metavar="RULE", help="An exception to what is allowed.")
]
Secrets = Annotated[
    list[str] | None, Option("--secret", metavar="NAME", help="A secret to add to its requests.")
]


def taking(group: type[G]) -> Callable[[Callable[Concatenate[G, ...], None]], Callable[..., None]]:
    """Gives a command a dataclass's fields as options. Its first argument is that dataclass."""

    def decorate(command: Callable[Concatenate[G, ...], None]) -> Callable[..., None]:
        shared = inspect.signature(group).parameters
        own = list(inspect.signature(command).parameters.values())[1:]

        @functools.wraps(command)
        def call(**values: Any) -> None:
            command(group(**{name: values.pop(name) for name in shared}), **values)

        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        return call

    return decorate


def check_vcpus(vcpus: int | None) -> int | None:
    # The API reads 0 as "the default", which is not what someone who types it means.
    if vcpus == 0:
        raise InvalidArgumentError("--vcpus cannot be 0; give 1 or more")
    return vcpus


def parse_size(option: str, text: str | None) -> int | None:
    """In MiB. Units are binary however they are spelt, and a bare number is MiB."""
    if text is None:
        return None
    match = re.fullmatch(rf"{_NUMBER} *(?:([mgt])i?b?)?", text.strip().lower())
    mib = Fraction(match[1]) * _MIB_PER_UNIT[match[2] or ""] if match else Fraction(0)
    if not 1 <= mib < 2**31:
        raise InvalidArgumentError(
            f"{option} cannot be {quoted(text)}; give a size like 512M or 2G"
        )
    return round(mib)


def parse_duration(option: str, text: str | None) -> float | None:
    """In seconds, which is also what a bare number is."""
    if text is None:
        return None
    spelt, part = re.sub(r"(?<=[0-9.])$", "s", text.strip().lower()), rf"{_NUMBER} *(ms|[smhd]) *"
    if not re.fullmatch(f"(?:{part})+", spelt):
        raise InvalidArgumentError(
            f"{option} cannot be {quoted(text)}; give a time like 30s, 5m or 1h30m"
        )
    return sum(float(n) * _SECONDS_PER_UNIT[unit] for n, unit in re.findall(part, spelt))


def parse_when(option: str, text: str | None) -> datetime | None:
    """A date, a time, or a duration that long ago. With no zone it is in UTC."""
    if text is None:
        return None
    spelt = text.strip().upper().removesuffix("AGO").strip()
    with suppress(ValueError, OverflowError, InvalidArgumentError):
        if spelt[-1:] in ("S", "M", "H", "D"):
            return datetime.now(UTC) - timedelta(seconds=parse_duration(option, spelt) or 0)
        time = datetime.fromisoformat(re.sub(r"^(\d{4}-\d\d)$", r"\1-01", spelt))
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    raise InvalidArgumentError(
        f"{option} cannot be {quoted(text)}; give a time like 2026-03, 2026-03-01T12:00 or 7d"
    )


def parse_rate(option: str, text: str | None) -> tuple[int, int] | None:
    """As requests and seconds."""
    if text is None:
        return None
    spelt = re.sub(
        r"(sec|second|min|minute|hr|hour|day)s?$", lambda m: m[1][0], text.strip().lower()
    )
    match = re.fullmatch(r"([0-9]{1,9}) */ *([0-9]{0,7}) *([smhd])", spelt)
    if not match:
        raise InvalidArgumentError(
            f"{option} cannot be {quoted(text)}; give a rate like 10/s, 100/m or 5000/24h"
        )
    return int(match[1]), int(match[2] or 1) * int(_SECONDS_PER_UNIT[match[3]])


def parse_env(items: list[str] | None) -> dict[str, str]:
    filled = [
        f"{item}={os.environ[item]}" if "=" not in item and item in os.environ else item
        for item in items or ()
    ]
    return parse_pairs("--env", filled)


def parse_pairs(option: str, items: list[str] | None) -> dict[str, str]:
    pairs = {}
    for item in items or ():
        key, equals, pairs[key] = item.partition("=")
        if not (key and equals):
            raise InvalidArgumentError(f"{option} cannot be {quoted(item)}; give KEY=VALUE")
    return pairs
