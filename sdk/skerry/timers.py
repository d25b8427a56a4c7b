"""What is done to a sandbox unasked. Times are in seconds, and 0 means never."""

import math
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypeVar

from google.protobuf.message import Message

from skerry import limits
from skerry.errors import InvalidArgumentError


@dataclass(frozen=True)
class Idle:
    """How long a sandbox may go without activity before each step, and how long it may live at all.

    A command counts as activity while a caller is attached to it, or with `count_detached` while
    it runs. A command wakes a sleeping sandbox, unless `manual_wake` is set. One that has been
    suspended for `keep_suspended` is deleted.
    """

    pause_after: float = 0
    suspend_after: float = limits.DEFAULT_SUSPEND_SECONDS
    delete_after: float = 0
    lifetime: float = 0
    count_detached: bool = False
    manual_wake: bool = False
    keep_suspended: float = 0


@dataclass(frozen=True)
class Schedule:
    """How often checkpoints of each kind are taken, if anything changed, and how many are kept."""

    disk_every: float = 0
    disk_kept: int = limits.DEFAULT_DISK_CHECKPOINTS_KEPT
    full_every: float = 0
    full_kept: int = limits.DEFAULT_FULL_CHECKPOINTS_KEPT


T = TypeVar("T", Idle, Schedule)


def to_fields(timers: Idle | Schedule | None) -> dict[str, Any] | None:
    if timers is None:
        return None
    values = {field: getattr(timers, field.name) for field in fields(timers)}
    return {
        field.name: {"seconds": _whole_seconds(field.name, value)} if field.type is float else value
        for field, value in values.items()
    }


def _whole_seconds(name: str, value: object) -> int:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is None or seconds == math.inf:
        return 0
    if not (isinstance(seconds, int | float) and 0 <= seconds <= limits.MAX_TIMER_SECONDS):
        raise InvalidArgumentError(
            f"{name} cannot be {value!r}; give up to {limits.MAX_TIMER_SECONDS} seconds, "
            "or 0 for never"
        )
    return math.ceil(seconds)


def from_message(kind: type[T], message: Message) -> T:
    values = {field.name: getattr(message, field.name) for field in fields(kind)}
    return kind(**{name: getattr(value, "seconds", value) for name, value in values.items()})
