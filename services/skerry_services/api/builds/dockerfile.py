"""Reads a Dockerfile. Whatever can be refused without running anything is refused here."""

import difflib
import json
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from skerry.errors import InvalidArgumentError, printable, quoted
from skerry_common.validation import check_size
from skerry_services.api.builds import limits, words

# These say how a container engine should run or show an image, and change nothing in a sandbox.
NOTES = ("EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_COMMANDS = ("RUN", "CMD", "ENTRYPOINT", "SHELL", "HEALTHCHECK")
_KEYWORDS = ("FROM", "ARG", "ENV", "WORKDIR", "USER", "COPY", "ADD", *_COMMANDS, *NOTES)
_FLAGS = {
    "FROM": ("platform",),
    "RUN": ("mount",),
    "COPY": ("chown", "chmod", "link", "from"),
    "ADD": ("chown", "chmod", "link", "checksum"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
}
_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(.*)", re.IGNORECASE)
_FLAG = re.compile(r"--([^\s=]+)=?(\S*)\s*")
_HEREDOC = re.compile(r"""\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    expands: bool


@dataclass(frozen=True)
class Mount:
    target: str
    # As `uid:gid`, or empty if it names neither.
    owner: str


@dataclass
class Instruction:
    line: int
    keyword: str
    # As it was written, on one line.
    text: str
    flags: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    # What follows the flags. Their quotes and variables are still in it, and in `words`.
    rest: str = ""
    words: list[str] = field(default_factory=list)
    is_json: bool = False
    # By the word that stands for each.
    heredocs: dict[str, Heredoc] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return printable(f"{self.keyword} {' '.join(self.text.split())}", 200)


@dataclass(frozen=True)
class Dockerfile:
    escape: str
    # The ARGs before FROM.
    preamble: list[Instruction]
    source: Instruction | None
    steps: list[Instruction]


def parse(text: str, *, needs_source: bool = True, contexts: Container[str] = ()) -> Dockerfile:
    check_size("the Dockerfile", len(text.encode()), limits.MAX_DOCKERFILE_BYTES)
    lines = re.split(r"\r*\n|\r", text.removeprefix("\ufeff"))
    escape, found = _escape(lines), []
    remaining = enumerate(lines, start=1)
    for number, line in remaining:
        if not _is_blank(line):
            with _at(number):
                found.append(_read(number, _joined(line, remaining, escape), remaining, escape))
                if "from" in found[-1].flags and found[-1].flags["from"] not in contexts:
                    raise InvalidArgumentError(
                        "COPY does not support '--from' but for a named context; a build has one "
                        "stage, so build the image elsewhere and start from that"
                    )
                check_size("the Dockerfile", len(found), limits.MAX_INSTRUCTIONS, "instructions")
    sources = [index for index, each in enumerate(found) if each.keyword == "FROM"]
    if len(sources) > 1:
        with _at(found[sources[1]].line):
            raise InvalidArgumentError(
                "a second FROM begins another stage, and only one is supported; build the image "
                "elsewhere and start from that"
            )
    if not sources and needs_source:
        raise InvalidArgumentError(
            "the Dockerfile has no FROM; begin with `FROM base`, or with an image", "BAD_DOCKERFILE"
        )
    if not sources:
        return Dockerfile(escape, [], None, found)
    preamble, (source, *steps) = found[: sources[0]], found[sources[0] :]
    for each in preamble:
        if each.keyword != "ARG":
            with _at(each.line):
                raise InvalidArgumentError(f"{each.keyword} comes before FROM; move it down")
    return Dockerfile(escape, preamble, source, steps)


def check_mode(text: str) -> int:
    if not re.fullmatch("0?[0-7]{1,4}", text):
        raise InvalidArgumentError(f"--chmod cannot be {quoted(text)}; give a mode like 755")
    return int(text, 8)


@contextmanager
def _at(line: int) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        reason = error.reason if error.reason == "OUT_OF_LIMITS" else "BAD_DOCKERFILE"
        raise InvalidArgumentError(f"line {line} of the Dockerfile: {error}", reason) from None


def _escape(lines: list[str]) -> str:
    for number, line in enumerate(lines, start=1):
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        if directive[1].lower() == "escape":
            if directive[2] in ("\\", "`"):
                return directive[2]
            with _at(number):
                raise InvalidArgumentError("the escape character must be \\ or `")
    return "\\"


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _joined(line: str, remaining: _Lines, escape: str) -> str:
    pieces = []
    while line.rstrip().endswith(escape):
        pieces.append(line.rstrip()[:-1])
        line = next((text for _, text in remaining if not _is_blank(text)), "")
    return "".join([*pieces, line]).strip()


def _read(number: int, line: str, remaining: _Lines, escape: str) -> Instruction:
    if "\0" in line:
        raise InvalidArgumentError("it holds a NUL character; save the file as UTF-8")
    typed, text = [*line.split(maxsplit=1), "", ""][:2]
    keyword = typed.upper()
    if keyword not in _KEYWORDS:
        nearest = difflib.get_close_matches(keyword[:20], _KEYWORDS, n=1, cutoff=0.7)
        remedy = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(_KEYWORDS)}"
        raise InvalidArgumentError(f"{quoted(typed)} is not a supported instruction; {remedy}")
    instruction, at = Instruction(number, keyword, text), 0
    while keyword in _FLAGS and (flag := _FLAG.match(text, at)):
        name, value, at = flag[1].lower(), flag[2], flag.end()
        _check_flag(keyword, name, value)
        if name == "mount":
            instruction.mounts.append(_mount(value, escape))
            check_size(keyword, len(instruction.mounts), limits.MAX_ARGUMENTS, "mounts")
        else:
            instruction.flags[name] = value
    instruction.rest = text[at:]
    if keyword == "HEALTHCHECK":
        kind, instruction.rest = [*instruction.rest.split(maxsplit=1), "", ""][:2]
        if kind.upper() == "NONE":
            return instruction
        if kind.upper() != "CMD":
            raise InvalidArgumentError("HEALTHCHECK needs CMD and a command, or NONE")
    if not instruction.rest:
        raise InvalidArgumentError(f"{keyword} needs an argument")
    instruction.words = words.split(instruction.rest, escape)
    if keyword in (*_COMMANDS, "COPY", "ADD"):
        with suppress(ValueError, RecursionError):
            items = json.loads(instruction.rest)
            if isinstance(items, list) and all(isinstance(item, str) for item in items):
                "".join(items).encode()
                instruction.words, instruction.is_json = items, True
    if keyword in ("RUN", "COPY", "ADD") and not instruction.is_json:
        _read_heredocs(instruction, remaining)
    _check_arguments(instruction, escape)
    return instruction


def _check_flag(keyword: str, name: str, value: str) -> None:
    if name not in _FLAGS[keyword]:
        remedy = f"it takes {', '.join(f'--{flag}' for flag in _FLAGS[keyword])}"
        raise InvalidArgumentError(f"{keyword} does not support {quoted(f'--{name}')}; {remedy}")
    if name != "link" and not value:
        raise InvalidArgumentError(f"--{name} needs a value, after an =")
    if name == "chmod" and "$" not in value:
        check_mode(value)


def _mount(text: str, escape: str) -> Mount:
    pairs = (option.partition("=") for option in text.split(","))
    options = {name.lower(): value for name, _, value in pairs}
    if options.get("type", "").lower() not in ("cache", "tmpfs") or "from" in options:
        raise InvalidArgumentError(
            "RUN supports --mount only for an empty cache or a tmpfs; COPY the files, or give the "
            "build a secret"
        )
    if not (target := options.get("target") or options.get("dst") or options.get("destination")):
        raise InvalidArgumentError("--mount needs a folder; add target=PATH")
    has_owner = "uid" in options or "gid" in options
    owner = f"{options.get('uid') or 0}:{options.get('gid') or 0}" if has_owner else ""
    for word in (target, owner):
        words.expand(word, None, escape, has_quotes=True)
    return Mount(target, owner)


def _read_heredocs(instruction: Instruction, remaining: _Lines) -> None:
    for word in instruction.words:
        if not (match := _HEREDOC.fullmatch(word)):
            continue
        body = []
        for _, line in remaining:
            line = line.lstrip("\t") if match[1] else line
            if line.rstrip() == match[3]:
                break
            body.append(f"{line}\n")
        else:
            raise InvalidArgumentError(f"{quoted(word)} has no end; add a line with only its name")
        if word in instruction.heredocs:
            raise InvalidArgumentError(f"{quoted(word)} is there twice; give each its own name")
        instruction.heredocs[word] = Heredoc(match[3], "".join(body), expands=not match[2])


def _check_arguments(instruction: Instruction, escape: str) -> None:
    keyword, given = instruction.keyword, instruction.words
    if keyword == "FROM" and len(given) != 1 and (len(given) != 3 or given[1].upper() != "AS"):
        raise InvalidArgumentError(
            "FROM takes one image or template; put a comment on its own line"
        )
    if keyword == "USER" and len(given) != 1:
        raise InvalidArgumentError("USER takes one user; put a comment on its own line")
    if keyword in ("COPY", "ADD") and len(given) < 2:
        raise InvalidArgumentError(f"{keyword} needs a source and a destination")
    if keyword == "SHELL" and not (instruction.is_json and given):
        raise InvalidArgumentError('SHELL needs a JSON list, like ["/bin/bash", "-c"]')
    if keyword == "RUN" and not given:
        raise InvalidArgumentError("RUN needs a command")
    if keyword == "ENV" and "=" not in given[0] and len(given) > 1:
        value = instruction.rest.removeprefix(given[0]).strip()
        if value.startswith("="):
            raise InvalidArgumentError("ENV takes NAME=VALUE, with no space around the =")
        given[:] = [f"{given[0]}={value}"]
    if keyword in ("ENV", "ARG"):
        for word in given:
            if word[0] in "=#" or (keyword == "ENV" and "=" not in word):
                raise InvalidArgumentError(
                    f"{quoted(word)} is not NAME=VALUE; quote a value that has spaces, and put a "
                    "comment on its own line"
                )
    if keyword == "WORKDIR":
        given[:] = [instruction.rest]
    if keyword not in (*_COMMANDS, *NOTES):
        check_size(keyword, len(given), limits.MAX_ARGUMENTS, "arguments")
        for word in (*given, *instruction.flags.values()):
            words.expand(word, None, escape, has_quotes=not instruction.is_json)
