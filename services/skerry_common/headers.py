"""The headers that the gateway sets: a secret's template, and a policy's header rules."""

import base64
import re
from collections.abc import Mapping

from skerry import limits
from skerry.errors import InvalidArgumentError, quoted
from skerry_common.validation import check_size

DEFAULT_TEMPLATE = "Authorization: Bearer {}"

_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]*"
_TEMPLATE = re.compile(f"({_NAME}) *: *([ -~]*)")
_SECRET = re.compile(r"\$\{secrets\.([^{}]*)\}")
# These say where a request goes and where it ends.
_RESERVED = re.compile(
    r"host|connection|content-length|transfer-encoding|te|trailer|upgrade|expect|keep-alive"
    r"|accept-encoding|proxy-.*"
)


def placeholder(secret_name: str) -> str:
    return f"skerry-placeholder-{secret_name}"


def check_template(template: str) -> str:
    """Returns its usual spelling. No error quotes it: the value may have been pasted into it."""
    match = (
        _TEMPLATE.fullmatch(template.strip()) if len(template) <= limits.MAX_RULE_LENGTH else None
    )
    if not match or match[2].count("{}") != 1:
        raise InvalidArgumentError(
            f"header must be a name, a colon, and text with one {{}} for the value, in up to "
            f"{limits.MAX_RULE_LENGTH} characters of ASCII, as in {DEFAULT_TEMPLATE!r}"
        )
    _check_is_free(match[1])
    return f"{match[1]}: {match[2]}"


def fill(template: str, value: str) -> tuple[bytes, bytes]:
    """Returns the header's name and value."""
    name, _, text = template.partition(": ")
    text = text.replace("{}", value)
    scheme, _, credentials = text.partition(" ")
    # base64 has no colon, so credentials that are encoded already are left alone.
    if scheme.lower() == "basic" and ":" in credentials:
        text = f"{scheme} {base64.b64encode(credentials.encode()).decode()}"
    return name.encode(), text.encode()


def check_rule(name: str, value: str) -> None:
    """No error quotes the value, which may be a credential."""
    check_size("a header rule", len(name) + len(value), limits.MAX_HEADER_RULE_BYTES)
    if not re.fullmatch(_NAME, name):
        raise InvalidArgumentError(
            f"{quoted(name)} cannot name a header; use letters, digits and '-'"
        )
    _check_is_free(name)
    if not (value.isascii() and value.isprintable()):
        raise InvalidArgumentError(f"the value of header {name} must be one line of ASCII")


def secrets_in(value: str) -> list[str]:
    """The names of those that a header rule's value stands for."""
    return [name.lower() for name in _SECRET.findall(value)]


def fill_rule(value: str, secrets: Mapping[str, str]) -> bytes:
    return _SECRET.sub(lambda match: secrets[match[1].lower()], value).encode()


def _check_is_free(name: str) -> None:
    if _RESERVED.fullmatch(name.lower().replace("_", "-")):
        raise InvalidArgumentError(f"header cannot be {name}, which the gateway sets itself")
