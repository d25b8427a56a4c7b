"""An idle policy, a schedule and a deadline, between their messages and the stored timers."""

from datetime import timedelta
from typing import Any, TypeVar

from google.protobuf.duration_pb2 import Duration

from skerry import limits
from skerry.errors import InvalidArgumentError
from skerry.v1.sandbox_pb2 import CheckpointSchedule, Deadline, IdlePolicy
from skerry_common.validation import check_range
from skerry_store.timers import Timers

# By the field of the message: the timer's name.
_IDLE = {
    "pause_after": "pause_seconds",
    "suspend_after": "suspend_seconds",
    "delete_after": "delete_seconds",
    "lifetime": "lifetime_seconds",
    "keep_suspended": "kept_seconds",
    "count_detached": "count_detached",
    "manual_wake": "manual_wake",
}
_SCHEDULE = {
    "disk_every": "disk_seconds",
    "disk_kept": "disk_kept",
    "full_every": "full_seconds",
    "full_kept": "full_kept",
}
_DEADLINE = {
    "after": "first_run_seconds",
    "after_resume": "later_run_seconds",
    "action": "deadline_action",
}
_NAMES = {IdlePolicy: _IDLE, CheckpointSchedule: _SCHEDULE, Deadline: _DEADLINE}

Message = TypeVar("Message", IdlePolicy, CheckpointSchedule, Deadline)


def to_timers(message: IdlePolicy | CheckpointSchedule | Deadline) -> dict[str, Any]:
    """Every timer that this kind of message sets, with the default for what it leaves out."""
    names = _NAMES[type(message)]
    timers = {name: getattr(Timers(), name) for name in names.values()}
    for field, value in message.ListFields():
        if not (name := names.get(field.name)):
            continue
        if name.endswith("_seconds"):
            value = whole_seconds(field.name, value)
        elif name.endswith("_kept"):
            check_range(field.name, value, 1, limits.MAX_CHECKPOINTS_KEPT)
        elif field.enum_type and value not in field.enum_type.values_by_number:
            raise InvalidArgumentError(f"{field.name} cannot be {value}")
        timers[name] = value
    return timers


def to_message(kind: type[Message], timers: Timers) -> Message:
    values = {field: getattr(timers, name) for field, name in _NAMES[kind].items()}
    for field, name in _NAMES[kind].items():
        if name.endswith("_seconds"):
            values[field] = timedelta(seconds=values[field])
    return kind(**values)


def whole_seconds(field: str, duration: Duration) -> int:
    check_range(f"{field} in seconds", duration.seconds, 0, limits.MAX_TIMER_SECONDS)
    if duration.nanos:
        raise InvalidArgumentError(f"{field} must be whole seconds")
    return duration.seconds
