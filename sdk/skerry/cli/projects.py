"""project create, ls, get, set and rm."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer
from typer import Option

from skerry import Client, Project, Rules
from skerry._messages import as_list
from skerry.cli import options
from skerry.cli.output import describe_size, print_json, print_table
from skerry.errors import InvalidArgumentError, quoted

app = typer.Typer(no_args_is_help=True, help="Projects, with their quotas and egress limits.")

Name = Annotated[str, typer.Argument(metavar="[ORG/]NAME", help="A project, or its id.")]
_UNLIMITED = ("unlimited", "none")
# By the quota's field: its word here, and how an amount of it is shown.
_QUOTAS: dict[str, tuple[str, Callable[[int], str]]] = {
    "sandboxes": ("sandboxes", str),
    "vcpus": ("vcpus", str),
    "memory_mib": ("memory", describe_size),
    "storage_mib": ("storage", describe_size),
}


def _amount(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=f"{help}, or `unlimited`.")


@dataclass(frozen=True)
class _Limits:
    sandboxes: Annotated[str | None, _amount("N", "The most sandboxes")] = None
    vcpus: Annotated[str | None, _amount("N", "The most vCPUs", "--vcpus", "--cpus")] = None
    memory: Annotated[str | None, _amount("SIZE", "The most memory")] = None
    storage: Annotated[str | None, _amount("SIZE", "The most storage")] = None
    rate: Annotated[str | None, _amount("N", "The most requests a second")] = None
    default: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="What a sandbox with no rules may reach, or `nothing`."),
    ] = None
    default_deny: Annotated[
        list[str] | None, Option(metavar="RULE", help="An exception to the default.")
    ] = None
    no_default: Annotated[bool, Option("--no-default", help="Remove the default.")] = False
    ceiling: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="The most that a sandbox may reach, or `nothing`."),
    ] = None
    ceiling_deny: Annotated[
        list[str] | None, Option(metavar="RULE", help="An exception to the ceiling.")
    ] = None
    no_ceiling: Annotated[bool, Option("--no-ceiling", help="Remove the ceiling.")] = False
    internal: Annotated[
        list[str] | None,
        Option(metavar="RANGE", help="Internal addresses that rules may reach, or `nothing`."),
    ] = None

    def given(self) -> dict[str, Any]:
        limits: dict[str, Any] = {
            name: _parse_amount(option, text, is_size=name.endswith("_mib"))
            for name, option, text in (
                ("sandboxes", "--sandboxes", self.sandboxes),
                ("vcpus", "--vcpus", self.vcpus),
                ("memory_mib", "--memory", self.memory),
                ("storage_mib", "--storage", self.storage),
                ("requests_per_second", "--rate", self.rate and self.rate.removesuffix("/s")),
            )
            if text is not None
        }
        for word, allow, deny, is_removed in (
            ("default", self.default, self.default_deny, self.no_default),
            ("ceiling", self.ceiling, self.ceiling_deny, self.no_ceiling),
        ):
            if is_removed and (allow or deny):
                raise InvalidArgumentError(f"--no-{word} cannot be used with --{word}")
            if deny and not allow:
                raise InvalidArgumentError(
                    f"the whole {word} is replaced, so give --{word} beside --{word}-deny"
                )
            if allow or is_removed:
                limits[f"egress_{word}"] = Rules(_listed(allow), deny or ()) if allow else None
        if self.internal:
            limits["internal_ranges"] = _listed(self.internal)
        return limits


@app.command()
@options.taking(_Limits)
def create(limits: _Limits, name: Name, as_json: options.Json = False) -> None:
    """Create a project, and print its id."""
    project = Client().projects.create(name, **limits.given())
    if as_json:
        print_json(asdict(project))
    else:
        print(project.id)


@app.command()
def ls(
    organisation: Annotated[str | None, Option("--org", help="Only this one's.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the projects that this key can see, and how much of each quota is taken."""
    found = Client().projects.list(organisation=organisation)
    if as_json:
        print_json([asdict(project) for project in found])
    else:
        columns = ["id", "name", *(word for word, _ in _QUOTAS.values())]
        rows = ([_describe(project)[column] for column in columns] for project in found)
        print_table([[column.upper() for column in columns], *rows])


@app.command()
def get(name: Name = "current", as_json: options.Json = False) -> None:
    """Show a project, by default this key's."""
    _show(Client().projects.get(name), as_json)


@app.command("set")
@options.taking(_Limits)
def change(limits: _Limits, name: Name, as_json: options.Json = False) -> None:
    """Change a project's limits. Those that are not given stay as they are."""
    if not (given := limits.given()):
        raise InvalidArgumentError("there is nothing to change; --help lists what can be")
    _show(Client().projects.update(name, **given), as_json)


@app.command()
def rm(name: Name) -> None:
    """Delete an empty project, and revoke its keys."""
    Client().projects.delete(name)


def _parse_amount(option: str, text: str, *, is_size: bool) -> int | None:
    spelt = text.strip().lower()
    if spelt in _UNLIMITED:
        return None
    if re.fullmatch("[0-9]{1,12}", spelt):
        return int(spelt)
    if is_size:
        return options.parse_size(option, text)
    raise InvalidArgumentError(f"{option} cannot be {quoted(text)}; give a number, or `unlimited`")


def _listed(texts: list[str]) -> list[str]:
    return [text for text in texts if text.strip().lower() not in ("nothing", "none")]


def _show(project: Project, as_json: bool) -> None:
    if as_json:
        print_json(asdict(project))
    else:
        print_table(_describe(project).items())


def _describe(project: Project) -> dict[str, str]:
    rows = {"id": project.id, "name": f"{project.organisation}/{project.name}"}
    for name, (word, spell) in _QUOTAS.items():
        used, most = getattr(project.used, name), getattr(project.quota, name)
        rows[word] = spell(used) if most is None else f"{spell(used)} of {spell(most)}"
    rate = project.quota.requests_per_second
    return rows | {
        "rate": f"{rate}/s" if rate else "unlimited",
        "default": _describe_rules(project.egress_default) or "not set",
        "ceiling": _describe_rules(project.egress_ceiling) or "not set",
        "internal": ", ".join(project.internal_ranges) or "nothing",
    }


def _describe_rules(rules: Rules | None) -> str:
    if rules is None:
        return ""
    allow, deny = (", ".join(as_list(each)) for each in (rules.allow, rules.deny))
    return (allow or "nothing") + (f", but not {deny}" if deny else "")
