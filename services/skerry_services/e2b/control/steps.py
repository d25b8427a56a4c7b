"""From a build's steps to a Dockerfile. Nothing here does any I/O.

Each step gets the same number of lines, so the line at which a build failed says which step it was.
"""

import json
import posixpath
import re
import shlex
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal

from pydantic import Field

from skerry.errors import InvalidArgumentError, quoted
from skerry.limits import DEFAULT_TEMPLATE
from skerry.v1 import template_pb2 as pb
from skerry_services.e2b.control.creating import USER
from skerry_services.e2b.failures import unsupported
from skerry_services.e2b.wire import Json, Model

HEAD_LINES = 100
_LINES_PER_STEP = 10
_READY_SECONDS = 600
_BASE_IMAGE = re.compile(r"(docker\.io/)?e2bdev/base(:latest)?")
_SHELL = ["/bin/bash", "-l", "-c"]
_PROVISION = (Path(__file__).parent / "provision.sh").read_text()
_ADD_USER = 'id "$1" >/dev/null 2>&1 || useradd -m -s /bin/bash "$1" || adduser -D "$1"'
# Commands run in a login shell, whose profile would otherwise put the usual PATH back.
_KEEP_PATH = "mkdir -p /etc/profile.d && export -p | grep '^export PATH=' >/etc/profile.d/path.sh"
# No line of a Dockerfile can hold these, so they come as arguments of the build.
_BREAKS = {"\n": "LINE_FEED", "\r": "CARRIAGE_RETURN"}
_ARGUMENTS = {"RUN": (1, 2), "COPY": (2, 5), "ENV": (2, 512), "WORKDIR": (1, 1), "USER": (1, 1)}


class Step(Model):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: list[str] = []
    files_hash: str = ""
    force: bool = False
    # These were the SDK's own business, and it passes them on.
    force_upload: bool = False
    resolve_symlinks: bool = False
    gzip: bool = True


class Recipe(Model):
    from_image: str = ""
    from_template: str = ""
    from_image_registry: Json = {}
    force: bool = False
    steps: list[Step] = Field([], max_length=256)
    start_cmd: str = ""
    ready_cmd: str = ""


def to_request(recipe: Recipe, parent: pb.Template | None) -> pb.CreateBuildRequest:
    """A COPY takes its files from the context that is named for its hash."""
    request = pb.CreateBuildRequest(no_cache=recipe.force)
    request.policy.allow.append("*")
    writer = _Writer(request, *((parent.user or "root", parent.cwd) if parent else ()))
    if parent:
        first = [f"FROM {parent.id}"]
    elif not recipe.from_image or _BASE_IMAGE.fullmatch(recipe.from_image):
        first = [f"FROM {DEFAULT_TEMPLATE}"]
    else:
        # An image's own command is not run, as it is not in E2B.
        request.image, request.start = recipe.from_image, ""
        request.registry_login.CopyFrom(_login(recipe.from_image_registry))
        script = f"RUN <<PREPARE_THE_IMAGE\n{_PROVISION}{_KEEP_PATH}\nPREPARE_THE_IMAGE"
        first = ["WORKDIR /", "USER root", *script.splitlines()]
    first += [f"SHELL {json.dumps(_SHELL)}", f"USER {_literal(writer.user)}"]
    lines = _padded(first + ([] if writer.cwd else ["WORKDIR ~"]), HEAD_LINES)
    for number, step in enumerate(recipe.steps, start=1):
        fewest, most = _ARGUMENTS[step.type]
        if not fewest <= len(step.args) <= most:
            raise InvalidArgumentError(f"step {number}, {step.type}, has the wrong arguments")
        if step.force and not request.no_cache_from_line:
            request.no_cache_from_line = len(lines) + 1
        lines += _padded(getattr(writer, f"on_{step.type.lower()}")(step), _LINES_PER_STEP)
    request.dockerfile = "\n".join(lines)
    if recipe.start_cmd:
        request.start = f"exec {shlex.join([*_SHELL, recipe.start_cmd])}"
    if recipe.ready_cmd:
        request.ready = f"exec {shlex.join([*_SHELL, recipe.ready_cmd])}"
        request.ready_timeout.seconds = _READY_SECONDS
    return request


def to_reason(build: pb.Build) -> Json:
    """The SDKs raise at the line of the user's program that added the step."""
    number, failure = _step_at(build.failure_line), build.failure
    is_last = not build.failure_line and not failure.startswith("FROM ")
    message = re.sub(r"^line \d+, ", "", failure) or "the build was cancelled"
    if run := re.fullmatch(r"""(['"])RUN (.*?)\1: (.*)""", message):
        cause = run[3]
        if build.failure_reason == "USER_NOT_FOUND" and (user := re.search("'.*?'", cause)):
            cause = f"command failed: unauthenticated: invalid username: {user[0]}"
        command = run[2].removeprefix(json.dumps([*_SHELL, ""])[:-2]).removesuffix('"]')
        message = f"failed to run command '{command}': {cause}"
    return {
        "step": "finalize" if is_last else str(number) if number > 0 else "base",
        "message": f"{message}\n{build.failure_output}".strip(),
    }


def in_terms_of_steps(message: str) -> str:
    """The user has never seen the Dockerfile."""
    line = r"^line (\d+) of the Dockerfile"
    return re.sub(line, lambda match: f"step {_step_at(int(match[1]))}", message)


@dataclass
class _Writer:
    """Each method named for a kind of step returns its lines."""

    request: pb.CreateBuildRequest
    user: str = USER
    # Empty for the home of whoever runs the command.
    cwd: str = ""

    def __post_init__(self) -> None:
        self.cwd = "" if self.cwd == "~" else self.cwd

    def on_run(self, step: Step) -> list[str]:
        command, user = [*step.args, ""][:2]
        is_plain = re.fullmatch(r"[\w./~$][ -~]*[^\s\\]", command, re.ASCII) and "<<" not in command
        line = f"RUN {command if is_plain else json.dumps([*_SHELL, command])}"
        return self.as_user(user or self.user, line)

    def on_copy(self, step: Step) -> list[str]:
        source, destination, owner, mode = [*step.args, "", ""][:4]
        if not re.fullmatch("[0-9A-Za-z_-]{1,200}", step.files_hash):
            raise InvalidArgumentError(f"the copy of {quoted(source)} has no valid filesHash")
        if not re.fullmatch("[0-7]{0,4}", mode):
            raise InvalidArgumentError(f"the mode of {quoted(source)} must be octal, as in 0755")
        # The SDK has applied the pattern, and the upload holds only what matched.
        parts = source.split("/")
        fixed = list(takewhile(lambda part: not re.search(r"[*?\[{]", part), parts))
        destination = self._absolute(destination) + "/" * (fixed != parts)
        paths = [
            re.sub(r"[$\\]", r"\\\g<0>", each) for each in ("/".join(fixed) or ".", destination)
        ]
        flags = f"--from={step.files_hash} --chown={_account(owner or self.user)}"
        return [f"COPY {flags}{f' --chmod={mode}' if mode else ''} {json.dumps(paths)}"]

    def on_env(self, step: Step) -> list[str]:
        names, values = step.args[::2], step.args[1::2]
        if len(names) != len(values) or not all(re.fullmatch(r"\w[\w.-]*", each) for each in names):
            raise InvalidArgumentError("ENV takes pairs of a variable's name and its value")
        pairs = " ".join(f'{name}="{value}"' for name, value in self._expandable(names, values))
        needed = {name: text for text, name in _BREAKS.items() if text in pairs}
        for name, text in needed.items():
            pairs, self.request.args[name] = pairs.replace(text, f"${{{name}}}"), text
        lines = [*(f"ARG {name}" for name in needed), f"ENV {pairs}"]
        return lines + (self.as_user("root", _script(_KEEP_PATH)) if "PATH" in names else [])

    def on_workdir(self, step: Step) -> list[str]:
        self.cwd = posixpath.normpath(self._absolute(step.args[0]))
        return [f"WORKDIR {_literal(self.cwd)}"]

    def on_user(self, step: Step) -> list[str]:
        self.user = _account(step.args[0])
        if self.user in ("root", USER) or not re.fullmatch(r"[A-Za-z_][\w.-]*", self.user):
            return [f"USER {self.user}"]
        return self.as_user("root", _script(_ADD_USER, self.user))

    def as_user(self, user: str, line: str) -> list[str]:
        if user == self.user:
            return [line]
        return [f"USER {_account(user)}", line, f"USER {_literal(self.user)}"]

    @property
    def _home(self) -> str:
        return "/root" if self.user in ("root", "0") else f"/home/{self.user.partition(':')[0]}"

    def _absolute(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            return self._home + path[1:]
        return posixpath.join(self.cwd or self._home, path)

    def _expandable(self, names: list[str], values: list[str]) -> list[tuple[str, str]]:
        """A value may use other variables, and HOME, as it would in a shell."""
        home = f"${{HOME:-{self._home}}}"
        escaped = (re.sub(r'"|\\(?!\$)', r"\\\g<0>", value) for value in values)
        return [
            (name, re.sub(r"(?<!\\)\$(HOME\b|\{HOME\})", lambda _: home, value))
            for name, value in zip(names, escaped, strict=True)
        ]


def _step_at(line: int) -> int:
    return (line - HEAD_LINES - 1) // _LINES_PER_STEP + 1


def _padded(lines: list[str], count: int) -> list[str]:
    return lines + [""] * (count - len(lines))


def _script(text: str, *arguments: str) -> str:
    return f"RUN {json.dumps(['/bin/sh', '-c', text, 'sh', *arguments])}"


def _account(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*(:[\w.-]+)?", text):
        raise InvalidArgumentError(f"{quoted(text)} is not a user; give NAME, or NAME:GROUP")
    return text


def _literal(text: str) -> str:
    if not text.isprintable():
        raise InvalidArgumentError(f"{quoted(text)} holds a control character; remove it")
    return text if re.fullmatch(r"[\w/.:-]+", text) else shlex.quote(text)


def _login(registry: Json) -> pb.RegistryLogin:
    kind = registry.get("type", "registry")
    if kind == "gcp":
        return pb.RegistryLogin(
            username="_json_key", password=str(registry.get("serviceAccountJson", ""))
        )
    if kind != "registry":
        raise unsupported(
            f"a registry of the type {quoted(str(kind))}", "give from_image a username and password"
        )
    return pb.RegistryLogin(
        username=str(registry.get("username", "")), password=str(registry.get("password", ""))
    )
