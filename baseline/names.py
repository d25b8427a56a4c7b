"""Lists what programs rely on and `buf breaking` does not see, one fact a line, or compares lists.

A line may be added and never removed. It is the other way round for `OWNER requires NAME`, unless
the owner is new too.
"""

import argparse
import dataclasses
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any, get_args

import typer.main

import skerry
from skerry import cli, errors
from skerry.mcp.tools import Tools
from skerry.v1 import sandbox_pb2
from skerry_common.settings import Settings
from skerry_services.api.http.routes import ROUTES
from skerry_store.migrate import MIGRATIONS

_ROOT = Path(__file__).parents[1]
_SOURCES = ("sdk", "services", "dataplane", "gateway", "guest")
_REQUIRES = " requires "


def listed() -> set[str]:
    return {
        *_routes(),
        *_commands("cli skerry", typer.main.get_command(cli.app)),
        *_sdk(),
        *_members("mcp tools", Tools, by_position=False),
        *_migrations(),
        *(f"setting {name}" for name in Settings.model_fields),
        *(f"constant {name}" for name in _constants()),
    }


def breaks(released: Set[str], now: Set[str]) -> list[str]:
    gone = [f"gone: {line}" for line in released - now if _REQUIRES not in line]
    stricter = [
        f"new: {line}"
        for line in now - released
        if _REQUIRES in line and line.partition(_REQUIRES)[0] in released
    ]
    return sorted(gone + stricter)


def _migrations() -> Iterator[str]:
    """A database that has had one will not have it again, so an edit would reach only new ones."""
    for path in MIGRATIONS.glob("*.sql"):
        yield f"migration {path.name} {hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"


def _routes() -> Iterator[str]:
    for route in ROUTES:
        for field, value in route.option.ListFields():
            yield f"http {route.method.name} {field.name} {value}"


def _commands(owner: str, command: Any) -> Iterator[str]:
    yield owner
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        if each in arguments:
            names = [f"argument {arguments.index(each) + 1}"]
        else:
            names = [name + " VALUE" * (not each.is_flag) for name in each.opts]
        yield from (f"{owner} {name}" for name in (*names, *each.secondary_opts))
        if each.required:
            yield f"{owner}{_REQUIRES}{names[0]}"
    for name, below in getattr(command, "commands", {}).items():
        yield from _commands(f"{owner} {name}", below)


def _sdk() -> Iterator[str]:
    """The members of the async classes are left out, since the blocking ones derive from them."""
    for name in skerry.__all__:
        yield f"python {name}"
        if not name.startswith("Async"):
            yield from _members(f"python {name}", getattr(skerry, name))
    yield from (f"python errors.{kind.__name__}" for kind in errors.SkerryError.__subclasses__())
    yield from _parameters("python Client", skerry.Client, by_position=True)
    # It connects at its first call, and makes none.
    with skerry.Client("http://127.0.0.1:1", "no key") as client:
        sandbox = skerry.AsyncSandbox(client._inner._transport, sandbox_pb2.Sandbox())
        yield from _parts("python Client", client)
        yield from _parts("python Sandbox", skerry.Sandbox(sandbox))


def _parts(owner: str, whole: object) -> Iterator[str]:
    """Such as `client.templates`, and `builds` in that."""
    for name, part in vars(whole).items():
        if not name.startswith("_") and type(part).__module__.startswith("skerry."):
            yield from _members(f"{owner}.{name}", type(part))
            yield from _parts(f"{owner}.{name}", part)


def _members(owner: str, kind: type, *, by_position: bool = True) -> Iterator[str]:
    own = [each for each in kind.__mro__ if each.__module__.startswith("skerry.")]
    names = {name for each in own for name in vars(each)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for each in own:
        names |= set(re.findall(r"\bself\.(\w+)(?:: .*)? = ", inspect.getsource(each)))
    for name in names - {"from_message", "to_message"}:
        if not name.startswith("_"):
            yield f"{owner}.{name}"
            if inspect.isfunction(member := getattr(kind, name, None)):
                yield from _parameters(f"{owner}.{name}", member, by_position=by_position)


def _parameters(owner: str, function: Callable[..., object], *, by_position: bool) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    for number, each in enumerate((each for each in parameters if each.name != "self"), start=1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            for unpacked in get_args(each.annotation):
                keys = getattr(unpacked, "__annotations__", ())
                yield from (f"{owner} takes {key}" for key in keys)
            continue
        yield f"{owner} takes {each.name}"
        if by_position and each.kind != each.KEYWORD_ONLY:
            yield f"{owner} takes {each.name} at {number}"
        if each.default is each.empty:
            yield f"{owner}{_REQUIRES}{each.name}"


def _constants() -> set[str]:
    """The reasons of errors, and the variables, that the manual names and the code has."""

    def found(pattern: str, paths: list[Path]) -> set[str]:
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    name = r"([A-Z0-9]+(?:_[A-Z0-9]+)+)"
    code = [path for folder in _SOURCES for path in (_ROOT / folder).rglob("*.py")]
    return found(f"`{name}`", list(_ROOT.glob("docs/*.md"))) & found(f'"{name}"', code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="an earlier list")
    if earlier := parser.parse_args().against:
        sys.exit("\n".join(breaks(set(earlier.read_text().splitlines()), listed())) or None)
    print(*sorted(listed()), sep="\n")


if __name__ == "__main__":
    main()
