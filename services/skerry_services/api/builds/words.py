"""Quotes, escapes and variables in a Dockerfile's arguments, by Docker's rules."""

import re
from collections.abc import Mapping

from skerry.errors import InvalidArgumentError, quoted
from skerry.limits import MAX_STRING_BYTES
from skerry_common.validation import check_size
from skerry_services.api.builds.limits import MAX_NESTING

_NAME = re.compile(r"\w+", re.ASCII)
_BRACED = re.compile(r"\{(\w+)(\}|:?[-+?])", re.ASCII)


def split(text: str, escape: str) -> list[str]:
    """At spaces outside quotes and braces. The words keep their quotes, for `expand`."""
    e = re.escape(escape)
    return re.findall(rf"""(?:{e}.|"(?:{e}.|[^"{e}])*+"|'[^']*+'|\$\{{[^{{}}]*+\}}|\S)+""", text)


def expand(
    text: str, variables: Mapping[str, str] | None, escape: str, *, has_quotes: bool = True
) -> str:
    """With no variables, it only checks the syntax."""
    return _Lexer(text, variables, escape, has_quotes).until("", depth=0)


class _Lexer:
    def __init__(
        self, text: str, variables: Mapping[str, str] | None, escape: str, has_quotes: bool
    ) -> None:
        self._text = text
        self._variables = variables
        self._escape = escape
        self._has_quotes = has_quotes
        self._at = 0

    def until(self, closer: str, depth: int) -> str:
        check_size("the nesting of quotes and variables", depth, MAX_NESTING, "levels")
        pieces, size = [], 0
        is_quoted = closer == '"' or not self._has_quotes
        escapable = ("$", self._escape, closer or "$")
        while (char := self._take()) != closer:
            if not char:
                raise self._unclosed(closer)
            following = self._text[self._at : self._at + 1]
            if char == self._escape and (following in escapable or not is_quoted):
                char = self._take()
            elif char == "$":
                char = self._variable(depth)
            elif char == '"' and not is_quoted:
                char = self.until('"', depth + 1)
            elif char == "'" and not is_quoted:
                if (end := self._text.find("'", self._at)) < 0:
                    raise self._unclosed("'")
                char, self._at = self._text[self._at : end], end + 1
            pieces.append(char)
            size += len(char)
            check_size("a value", size, MAX_STRING_BYTES)
        return "".join(pieces)

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _variable(self, depth: int) -> str:
        variables = self._variables or {}
        if match := _NAME.match(self._text, self._at):
            self._at = match.end()
            return variables.get(match[0], "")
        if not self._text.startswith("{", self._at):
            return "$"
        if not (match := _BRACED.match(self._text, self._at)):
            raise InvalidArgumentError(
                f"{quoted(self._text[self._at - 1 :])} is not a supported substitution; use "
                "${NAME}, ${NAME:-default}, ${NAME:+other} or ${NAME:?message}"
            )
        self._at = match.end()
        name, operator = match.groups()
        value = variables.get(name, "")
        if operator == "}":
            return value
        word = self.until("}", depth + 1)
        is_set = bool(value) if operator[0] == ":" else name in variables
        if operator[-1] == "+":
            return word if is_set else ""
        if operator[-1] == "?" and not is_set and self._variables is not None:
            raise InvalidArgumentError(f"{name} needs a value: {quoted(word)}")
        return value if is_set else word

    def _unclosed(self, closer: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{quoted(self._text)} lacks a closing {closer}; add one")
