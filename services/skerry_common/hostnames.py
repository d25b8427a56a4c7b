"""One spelling for each name: lower-case ASCII, with no final dot."""

import re
from ipaddress import IPv4Address

import idna

_MAX_LENGTH = 253
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# Resolvers and URL parsers read 127.1, 0x7f000001 and 2130706433 as addresses.
_NUMERIC_END = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)$")


def canonical(text: str) -> str | None:
    """Nothing, if the text is not a name."""
    if len(text) > _MAX_LENGTH + 1:
        return None
    if not text.isascii():
        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            return None
    name = text.lower().removesuffix(".")
    is_name = len(name) <= _MAX_LENGTH and _NAME.fullmatch(name) and not _NUMERIC_END.search(name)
    return name if is_name else None


def as_address(text: str) -> IPv4Address | None:
    """Only the plain dotted form counts, as parsers disagree about the others."""
    try:
        return IPv4Address(text)
    except ValueError:
        return None


def matches(pattern: str, name: str) -> bool:
    """`*.example.com` covers names at any depth under `example.com`, and not that name itself."""
    return name.endswith(pattern[1:]) if pattern.startswith("*") else name == pattern
