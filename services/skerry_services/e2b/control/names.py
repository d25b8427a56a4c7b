"""E2B's names for templates, snapshots and builds, and Skerry's."""

import base64
import uuid

from skerry.errors import NotFoundError, quoted
from skerry.limits import DEFAULT_TEMPLATE
from skerry_common import ids

DEFAULT_TAG = "default"
# The tag that a bare name means is `default` there and `latest` here, so the two change places.
_SWAPPED = {"default": "latest", "latest": "default"}
# A checkpoint has no tags, so a snapshot's is made a part of its name.
_TAG_JOINT = ".."
_SPARE_BITS = 20


def swap_tag(tag: str) -> str:
    return _SWAPPED.get(tag, tag)


def split(reference: str) -> tuple[str, str]:
    """`[TEAM/]NAME[:TAG]` as a name, and E2B's tag or nothing. The key says whose it is."""
    name, _, tag = reference.partition(":")
    return name.rpartition("/")[2], tag


def is_base(reference: str) -> bool:
    return split(reference) in ((DEFAULT_TEMPLATE, ""), (DEFAULT_TEMPLATE, DEFAULT_TAG))


def to_template(reference: str) -> str:
    name, tag = split(reference)
    return f"{name}:{swap_tag(tag)}" if tag else name


def to_checkpoint(reference: str) -> str:
    name, tag = split(reference)
    return name if tag in ("", DEFAULT_TAG) else f"{name}{_TAG_JOINT}{tag}"


def from_checkpoint(name: str) -> str:
    return name.replace(_TAG_JOINT, ":", 1)


def is_checkpoint_id(reference: str) -> bool:
    return ids.has_form("ckp", to_checkpoint(reference))


def to_uuid(build_id: str) -> str:
    bits = base64.b32decode(f"{build_id.partition('-')[2]}aaaa", casefold=True)
    return str(uuid.UUID(int=int.from_bytes(bits) >> _SPARE_BITS))


def from_uuid(text: str) -> str:
    try:
        bits = (uuid.UUID(text).int << _SPARE_BITS).to_bytes(15)
    except (ValueError, OverflowError):
        raise NotFoundError(f"there is no build {quoted(text)}", "BUILD_NOT_FOUND") from None
    return f"bld-{base64.b32encode(bits).decode().lower()[:20]}"
