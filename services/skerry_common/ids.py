"""Ids: a type prefix and 100 bits, in characters that suit hostnames, paths and the jailer."""

import base64
import hashlib
import re
import secrets

from skerry.errors import InvalidArgumentError, quoted

SANDBOX_PREFIX = "sbx"
_SAFE = re.compile(r"[a-z]+-[a-z0-9]{1,40}")


def new(prefix: str) -> str:
    return _spell(prefix, secrets.token_bytes(15))


def derived(prefix: str, *parts: object) -> str:
    """The same id for the same parts."""
    return _spell(prefix, hashlib.sha256(repr(parts).encode()).digest())


def has_form(prefix: str, text: str) -> bool:
    return re.fullmatch(f"{prefix}-[a-z2-7]{{20}}", text) is not None


def checked(id: str) -> str:
    """Guards every place where an id from another process becomes part of a path."""
    if not _SAFE.fullmatch(id):
        raise InvalidArgumentError(f"{quoted(id)} is not an id", "MALFORMED_ID")
    return id


def _spell(prefix: str, bits: bytes) -> str:
    return f"{prefix}-{base64.b32encode(bits).decode().lower()[:20]}"
