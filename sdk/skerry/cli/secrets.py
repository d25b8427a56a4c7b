"""secret set, ls, rm, attach and detach."""

import getpass
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from skerry import Client, Rate, SecretInfo, config, limits
from skerry.cli import options
from skerry.cli.output import print_json, print_table
from skerry.errors import InvalidArgumentError

app = typer.Typer(no_args_is_help=True, help="Credentials that sandboxes use and cannot read.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The secret's name.")]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="The secrets' names.")]
Scope = Annotated[
    str | None, typer.Option(help="organisation, project or sandbox. [default: project]")
]
Owner = Annotated[str | None, typer.Option(metavar="ID", help="The one sandbox that it is for.")]
RateOption = Annotated[str | None, typer.Option(metavar="N/TIME", help="Such as 100/m.")]


# Otherwise a value typed as an argument would be repeated in the complaint about it.
@app.command(name="set", context_settings={"allow_extra_args": True})
def set_(
    context: typer.Context,
    name: Name,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="RULE", help="Where it goes: [METHOD] HOST[/PATH]."),
    ] = None,
    header: Annotated[
        str | None, typer.Option(help="[default: 'Authorization: Bearer {}']")
    ] = None,
    basic: Annotated[
        str | None, typer.Option(metavar="USER", help="Send it as this user's password.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="VAR", help="A variable to hold its placeholder.")
    ] = None,
    rate: RateOption = None,
    sandbox_rate: RateOption = None,
    scope: Scope = None,
    sandbox: Owner = None,
    as_json: options.Json = False,
) -> None:
    """Create or replace a secret, with the value on standard input. With no options, rotate it."""
    if context.args or "=" in name:
        raise InvalidArgumentError("give the value on standard input, where others cannot see it")
    if header and basic is not None:
        raise InvalidArgumentError("--header and --basic cannot be used together")
    settings: dict[str, Any] = {
        "hosts": hosts,
        "header": header if basic is None else f"Authorization: Basic {basic}:{{}}",
        "env": env,
        "rate": options.parse_rate("--rate", rate),
        "sandbox_rate": options.parse_rate("--sandbox-rate", sandbox_rate),
        "scope": scope,
        "sandbox": sandbox,
    }
    info = Client().secrets.set(name, _read_value(name), **settings)
    if as_json:
        print_json(_as_dict(info))
    else:
        print(f"Secret {info.name} is set for {', '.join(info.hosts)}.", file=sys.stderr)


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List the secrets, without their values."""
    found = Client().secrets.list()
    if as_json:
        print_json([_as_dict(info) for info in found])
        return
    rows = (
        (
            *(info.name, info.sandbox or info.scope, ", ".join(info.hosts), info.header, info.env),
            *(_describe(info.rate), _describe(info.sandbox_rate), info.version),
        )
        for info in found
    )
    print_table(
        [("NAME", "SCOPE", "HOSTS", "HEADER", "ENV", "RATE", "SANDBOX-RATE", "VERSION"), *rows]
    )


@app.command()
def rm(name: Name, scope: Scope = None, sandbox: Owner = None) -> None:
    """Revoke a secret, and end the requests that are using it."""
    where: dict[str, Any] = {"scope": scope, "sandbox": sandbox}
    Client().secrets.delete(name, **where)


@app.command()
def attach(sandbox: options.SandboxName, names: Names) -> None:
    """Give a running sandbox more secrets."""
    Client().get(sandbox).attach_secrets(names)


@app.command()
def detach(sandbox: options.SandboxName, names: Names) -> None:
    """Take secrets from a running sandbox."""
    Client().get(sandbox).detach_secrets(names)


def _read_value(name: str) -> str:
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        try:
            return getpass.getpass(f"Value of {name}: ")
        except EOFError:
            return ""
    # There is room for UTF-16 and for white space, and an endless input is not waited for.
    data = sys.stdin.buffer.read(4 * limits.MAX_SECRET_BYTES + 1)
    if len(data) > 4 * limits.MAX_SECRET_BYTES:
        raise InvalidArgumentError(f"the value is longer than {limits.MAX_SECRET_BYTES} bytes")
    try:
        return config.decode(data)
    except UnicodeDecodeError:
        raise InvalidArgumentError("the value is not UTF-8 text") from None


def _describe(rate: Rate | None) -> str:
    return f"{rate.requests}/{rate.seconds}s" if rate else ""


def _as_dict(info: SecretInfo) -> dict[str, object]:
    rates = {"rate": info.rate, "sandbox_rate": info.sandbox_rate}
    return asdict(info) | {name: rate and rate._asdict() for name, rate in rates.items()}
