"""Overwrites a secret wherever a stream of bytes echoes it.

Each byte becomes an asterisk, so lengths, offsets and the framing of whatever carries it all hold.
"""

import base64
import binascii
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

from skerry import limits

_VISIBLE = bytes(range(0x21, 0x7F))
# A shorter run of base64 would turn up by chance.
_MIN_ENCODED_LENGTH = 8
# What the JSON of Go, Gson and .NET escapes beyond the need, and how.
_JSON_DIALECTS = (("<>&", "\\u%04x"), ("<>&='", "\\u%04x"), ("<>&'\"+`", "\\u%04X"))


def needles(value: str, header_value: bytes) -> frozenset[bytes]:
    """The forms in which a server is likely to repeat a value that it got in this header."""
    plain, found = {value}, set()
    scheme, _, encoded = header_value.partition(b" ")
    if scheme.lower() == b"basic":
        found.add(encoded.rstrip(b"="))
        # The value may be a whole login, perhaps in base64, of which a server shows the password.
        with suppress(binascii.Error, UnicodeDecodeError):
            login = base64.b64decode(encoded).decode()
            if value in (login, encoded.decode()):
                user, _, password = login.partition(":")
                plain.add(password or user)
    for text in plain:
        found.update(_spellings(text))
    return frozenset(each for each in found if len(each) >= limits.MIN_SECRET_BYTES)


def _spellings(text: str) -> Iterator[bytes]:
    raw = text.encode()
    yield raw
    # WSGI servers, among others, read a header as Latin-1.
    for reading in {text, raw.decode("latin-1")}:
        in_json = json.dumps(reading)[1:-1]
        forms = [reading, in_json, in_json.replace("/", "\\/")]
        for escaped, form in _JSON_DIALECTS:
            spelt = (form % ord(c) if c in escaped else json.dumps(c)[1:-1] for c in reading)
            forms.append("".join(spelt))
        for in_url in (quote(reading), quote(reading, safe=""), quote_plus(reading)):
            forms += [in_url, re.sub("%..", lambda escape: escape[0].lower(), in_url)]
        yield from (form.encode() for form in forms)
    # Inside longer base64 it has one of three alignments, and shares its edges with its neighbours.
    for before in range(3):
        whole = base64.b64encode(bytes(before) + raw)
        middle = whole[(before * 8 + 5) // 6 : (before + len(raw)) * 8 // 6]
        if len(middle) >= _MIN_ENCODED_LENGTH:
            yield from (middle, middle.translate(bytes.maketrans(b"+/", b"-_")))


def redact(data: bytes, needles: Collection[bytes]) -> bytes:
    return _mask(data, data, needles)


class Redactor:
    """For one stream. It holds back a last unfinished word, in case the rest of a secret follows.

    Holding back only what really begins a secret would let a guest find it out byte by byte, by
    having its guesses echoed and watching which of them are late.
    """

    def __init__(self, needles: Collection[bytes]) -> None:
        """The caller may add to `needles` as the stream goes on."""
        self._needles = needles
        self._count = self._longest = 0
        self._word_bytes = _VISIBLE
        self._held = self._held_masked = b""

    def feed(self, data: bytes) -> bytes:
        if self._count != len(self._needles):
            self._count, self._longest = len(self._needles), max(map(len, self._needles))
            if b"".join(self._needles).translate(None, _VISIBLE):
                self._word_bytes = _VISIBLE + b" " + bytes(range(0x80, 0x100))
        raw = self._held + data
        masked = _mask(raw, self._held_masked + data, self._needles)
        start = max(len(raw) - self._longest + 1, 0)
        cut = start + len(raw[start:].rstrip(self._word_bytes))
        self._held, self._held_masked = raw[cut:], masked[cut:]
        return masked[:cut]

    def flush(self) -> bytes:
        """For the end of a message, past which no secret continues."""
        rest, self._held, self._held_masked = self._held_masked, b"", b""
        return rest


def _mask(raw: bytes, shown: bytes, needles: Collection[bytes]) -> bytes:
    """Looks in `raw` and overwrites in `shown`, so that occurrences which overlap are all found."""
    masked = None
    for needle in needles:
        position = raw.find(needle)
        while position >= 0:
            masked = masked or bytearray(shown)
            masked[position : position + len(needle)] = b"*" * len(needle)
            position = raw.find(needle, position + 1)
    return bytes(masked) if masked else shown
