"""The files that `--env-file` names."""

import io
import os
import re
from collections.abc import Iterator

from skerry.config import expanded
from skerry.errors import InvalidArgumentError, quoted

MAX_ENV_FILE_BYTES = 1 << 20
_VARIABLE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]*")


def read_env_files(paths: list[str]) -> dict[str, str]:
    """Later lines win. Nothing is interpolated, and no error shows a value, which may be secret."""
    return {name: value for path in paths for name, value in _variables(path)}


def _variables(path: str) -> Iterator[tuple[str, str]]:
    from dotenv.parser import parse_stream

    for binding in parse_stream(io.StringIO(_env_text(path), newline=None)):
        text, name = binding.original.string, binding.key
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        where = f"line {line} of {quoted(path)}"
        if binding.error or (name is not None and not _VARIABLE.fullmatch(name)):
            raise InvalidArgumentError(f"{where} is not NAME=VALUE; check its name and its quotes")
        if name is None:
            continue
        value = os.environ.get(name) if binding.value is None else binding.value
        if value is None:
            raise InvalidArgumentError(
                f"{where} has no '=', and names no variable that is set here; give NAME=VALUE"
            )
        yield name, value


def _env_text(path: str) -> str:
    try:
        with expanded(path).open("rb") as file:
            content = file.read(MAX_ENV_FILE_BYTES + 1)
        if len(content) > MAX_ENV_FILE_BYTES:
            fault = f"it is over the limit of {MAX_ENV_FILE_BYTES} bytes"
        elif "\0" not in (text := content.decode("utf-8-sig")):
            return text
        else:
            fault = "it holds NUL bytes; save it as UTF-8"
    except UnicodeError:
        fault = "it is not UTF-8; save it as that"
    except OSError as error:
        fault = str(error.strerror)
    raise InvalidArgumentError(f"cannot read the env file {quoted(path)}: {fault}")
