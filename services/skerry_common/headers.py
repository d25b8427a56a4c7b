"""A secret's header: its template, and the placeholder that stands for it in a guest."""

import base64
import re

from skerry import limits
from skerry.errors import InvalidArgumentError

DEFAULT_TEMPLATE = "Authorization: Bearer {}"

_TEMPLATE = re.compile(r"([A-Za-z0-9][A-Za-z0-9_.-]*) *: *([ -~]*)")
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
    if _RESERVED.fullmatch(match[1].lower().replace("_", "-")):
        raise InvalidArgumentError(f"header cannot be {match[1]}, which the gateway sets itself")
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
