"""template: build, ls, get, tag, builds, logs, cancel and rm. Also what `--image` does."""

import hashlib
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from skerry import Client
from skerry.cli import options
from skerry.cli.output import describe_size, describe_time, print_json, print_table
from skerry.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from skerry.templates import Template, local_image

app = typer.Typer(no_args_is_help=True, help="Build and manage what sandboxes start from.")

_Version = Annotated[str, Argument(metavar="TEMPLATE", help="NAME, NAME:TAG or a version's id.")]
_Build = Annotated[str, Argument(metavar="BUILD", help="Its id, or its template's name.")]
_Only = Annotated[str | None, Argument(metavar="[NAME]", help="Only this template's.")]


def template_for(client: Client, template: str | None, image: str | None) -> str | None:
    """What a create should name. Whatever must be built first is, with its progress shown."""
    if image:
        return _from_image(client, image)
    if template:
        try:
            client.templates.get(template)
        except NotFoundError as error:
            if error.reason == "TEMPLATE_NOT_BUILT":
                _show(f"==> Building the template {template}, for its first use\n")
                _build(client, template.partition(":")[0])
    return template


@app.command()
def build(
    name: Annotated[str, Argument(metavar="NAME[:TAG]", help="The template.")],
    context: Annotated[
        Path | None, Argument(metavar="[FOLDER]", help="What COPY takes from. [default: .]")
    ] = None,
    file: Annotated[
        str | None, Option("--file", "-f", metavar="FILE", help="[default: FOLDER/Dockerfile]")
    ] = None,
    image: Annotated[
        str | None, Option(metavar="REF", help="An image or its archive, in place of FROM.")
    ] = None,
    builtin: Annotated[bool, Option("--builtin", help="Build Skerry's own of this name.")] = False,
    registry_user: Annotated[
        str | None, Option(metavar="USER", help="Pull as this user. The password is on stdin.")
    ] = None,
    args: Annotated[
        list[str] | None, Option("--build-arg", metavar="K=V", help="A value for an ARG.")
    ] = None,
    tags: Annotated[list[str] | None, Option("--tag", "-t", help="[default: latest]")] = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    secrets: options.Secrets = None,
    start: Annotated[
        str | None, Option(metavar="LINE", help="What runs in each sandbox, or '' for nothing.")
    ] = None,
    ready: Annotated[str | None, Option(metavar="LINE", help="Succeeds once that is up.")] = None,
    ready_timeout: Annotated[str | None, Option(metavar="TIME", help="[default: 2m]")] = None,
    vcpus: options.Vcpus = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Pull and run everything anew.")] = False,
    timeout: Annotated[str | None, Option(metavar="TIME", help="[default: 1h]")] = None,
    as_json: options.Json = False,
) -> None:
    """Build a version from a Dockerfile or an image, and print its id."""
    if builtin and (context or file or image):
        raise InvalidArgumentError("--builtin cannot be used with a folder, --file or --image")
    if file == "-" and registry_user:
        raise InvalidArgumentError("--file - and --registry-user cannot both read standard input")
    template = _build(
        Client(),
        name,
        dockerfile=_piped_dockerfile() if file == "-" else file and Path(file),
        context=context or (None if builtin or (image and not file) else Path()),
        image=image,
        registry_login=(registry_user, _password()) if registry_user else None,
        args=options.parse_pairs("--build-arg", args),
        tags=tags,
        allow=allow,
        deny=deny,
        secrets=secrets,
        start=start,
        ready=ready,
        ready_timeout=options.parse_duration("--ready-timeout", ready_timeout),
        vcpus=options.check_vcpus(vcpus),
        memory_mib=options.parse_size("--memory", memory),
        disk_mib=options.parse_size("--disk", disk),
        no_cache=no_cache,
        timeout=options.parse_duration("--timeout", timeout),
    )
    if as_json:
        print_json(asdict(template))
    else:
        print(template.id)


@app.command()
def ls(name: _Only = None, as_json: options.Json = False) -> None:
    """List the versions that have been built, newest first."""
    found = Client().templates.list(name)
    if as_json:
        print_json([asdict(each) for each in found])
        return
    rows = (
        (each.id, each.name, ", ".join(each.tags), each.source, describe_time(each.create_time))
        for each in found
    )
    print_table([("ID", "NAME", "TAGS", "FROM", "CREATED"), *rows])


@app.command()
def get(template: _Version, as_json: options.Json = False) -> None:
    """Show a version."""
    found = Client().templates.get(template)
    if as_json:
        print_json(asdict(found))
        return
    print_table(
        [
            *(("id", found.id), ("name", found.name), ("tags", ", ".join(found.tags))),
            *(("from", found.source), ("user", found.user), ("cwd", found.cwd)),
            *(("env", f"{name}={value}") for name, value in found.env.items()),
            *(("start", found.start), ("ready", found.ready), ("vcpus", found.vcpus)),
            *(("memory", describe_size(found.memory_mib)), ("disk", describe_size(found.disk_mib))),
            *(("build", found.build), ("created", describe_time(found.create_time))),
        ]
    )


@app.command()
def tag(template: _Version, tag: Annotated[str, Argument(help="Such as stable.")]) -> None:
    """Move a tag to a version."""
    Client().templates.tag(template, tag)


@app.command()
def builds(name: _Only = None, as_json: options.Json = False) -> None:
    """List builds, newest first."""
    found = Client().templates.builds.list(name)
    if as_json:
        print_json([asdict(each) for each in found])
        return
    rows = (
        (
            each.id,
            each.name,
            each.state,
            describe_time(each.create_time),
            each.template or each.failure,
        )
        for each in found
    )
    print_table([("ID", "NAME", "STATE", "BEGUN", "OUTCOME"), *rows])


@app.command()
def logs(build: _Build) -> None:
    """Print a build's log, and follow it until the build ends."""
    ended = Client().templates.builds.watch(build, lambda text: print(text, end="", flush=True))
    if ended.state != "succeeded":
        outcome = f"failed: {ended.failure}" if ended.failure else "was cancelled"
        raise FailedPreconditionError(f"build {ended.id} {outcome}")


@app.command()
def cancel(build: _Build) -> None:
    """Stop a build."""
    Client().templates.builds.cancel(build)


@app.command()
def rm(
    templates: Annotated[
        list[str],
        Argument(metavar="TEMPLATE...", help="NAME for all, NAME:TAG for a tag, or an id."),
    ],
) -> None:
    """Delete templates, versions or tags. No sandbox is harmed."""
    client = Client()
    for template in dict.fromkeys(templates):
        client.templates.delete(template)


def _from_image(client: Client, image: str) -> str:
    """Each image gets a template of its own. A file may have changed, so it is always looked at."""
    archive = local_image(image)
    identity = f"{archive[0].resolve()}:{archive[1]}" if archive else image
    stem = re.sub(r"[^A-Za-z0-9.]+", "-", identity.rpartition("/")[2])[:40].strip("-")
    name = f"image-{stem}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]}"
    try:
        known = client.templates.get(name)
    except NotFoundError:
        return _build(client, name, image=image).id
    if not archive or known.source == f"upload {client.templates.upload(archive[0])}":
        return known.id
    return _build(client, name, image=image).id


def _build(client: Client, name: str, **chosen: Any) -> Template:
    try:
        return client.templates.build(name, on_log=_show, **chosen)
    except FailedPreconditionError as error:
        # The rest is the step's output, which has been shown.
        raise FailedPreconditionError(str(error).partition("\n")[0], error.reason) from None


def _show(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _piped_dockerfile() -> str:
    """The line end marks it as text and not a path. What is not UTF-8 is refused by `build`."""
    return sys.stdin.buffer.read().decode(errors="surrogateescape") + "\n"


def _password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, err=True))
    return sys.stdin.readline().rstrip("\r\n")
