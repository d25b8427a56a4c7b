"""HTTP paths, as path rules judge them.

Servers disagree about what a path means: some decode `%2F`, or decode twice, or read `\\` as `/`,
or drop `;parameters`, or ignore case. So a path is read twice. The strict reading is RFC 3986's,
and is what the upstream is sent. The loose one takes every liberty. An allow rule must hold under
both, and a deny rule under either.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

_ESCAPES = re.compile(r"%[0-9A-Fa-f]{2}(?:%[0-9A-Fa-f]{2})*")
# Each stray percent sign becomes %25, which is in normal form already.
_OTHER_ESCAPE = re.compile(r"%(?!25)([0-9A-Fa-f]{2})")
_WIDE_ESCAPE = re.compile(r"%[uU]([0-9A-Fa-f]{4})")
_UNRESERVED = re.compile(r"[A-Za-z0-9._~-]")
_SEGMENT_END = re.compile(r"[;?#\x00]")
_MAX_DECODINGS = 3
# Normalising sorts a run of combining marks, in quadratic time.
_LONG_RUN = re.compile(r"[\x00-\x7f][^\x00-\x7f]{1024}")


@dataclass(frozen=True, slots=True)
class Path:
    strict: str
    # The segments, or nothing if some server could take the path to another folder.
    loose: tuple[str, ...] | None

    @classmethod
    def read(cls, text: str) -> Self:
        """`text` begins with a slash, and has no query."""
        strict = normalise(text)
        return cls(strict, _read_loosely(strict))

    def is_surely_under(self, prefix: "Path") -> bool:
        folder = prefix.strict.removesuffix("/")
        return self.loose is not None and f"{self.strict}/".startswith(f"{folder}/")

    def may_be_under(self, prefix: "Path") -> bool:
        if self.loose is None or prefix.loose is None:
            return True
        return self.loose[: len(prefix.loose)] == prefix.loose


def normalise(text: str) -> str:
    """RFC 3986's normal form: needless escapes undone, and dot segments resolved."""
    # A stray percent sign is escaped first, or undoing the escapes after it could form a new one.
    text = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", quote(text, safe="%/:@!$&'()*+,;=[]\\^`{|}<>\""))
    segments = _OTHER_ESCAPE.sub(_plain_if_unreserved, text).split("/")[1:]
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)


def _plain_if_unreserved(escape: re.Match[str]) -> str:
    character = chr(int(escape[1], 16))
    return character if _UNRESERVED.fullmatch(character) else escape[0].upper()


def _decode(escapes: re.Match[str]) -> str:
    """`unquote` would raise and catch an exception for every stray percent sign."""
    return bytes.fromhex(escapes[0].replace("%", "")).decode()


def _read_loosely(text: str) -> tuple[str, ...] | None:
    for _ in range(_MAX_DECODINGS):
        try:
            text = _ESCAPES.sub(_decode, _WIDE_ESCAPE.sub(lambda m: chr(int(m[1], 16)), text))
        except UnicodeDecodeError:
            return None  # An overlong form of UTF-8 can spell a dot.
    if _ESCAPES.search(text) or _WIDE_ESCAPE.search(text) or _LONG_RUN.search(text):
        return None
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\\", "/")
    segments = [_SEGMENT_END.split(segment, maxsplit=1)[0] for segment in folded.split("/")]
    if any(segment.strip() and not segment.replace(".", "").strip() for segment in segments):
        return None
    return tuple(filter(None, (segment.rstrip(". ").strip() for segment in segments)))
