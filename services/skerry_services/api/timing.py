"""An idle policy and a schedule, between their messages and the timers that are stored."""

from datetime import timedelta
from typing import Any

from skerry import limits
from skerry.errors import InvalidArgumentError
from skerry.v1.sandbox_pb2 import CheckpointSchedule, IdlePolicy
from skerry_common.validation import check_range
from skerry_store.timers import Timers

# By the field of the message: the timer's name.
_IDLE = {
    "pause_after": "pause_seconds",
    "suspend_after": "suspend_seconds",
    "delete_after": "delete_seconds",
    "lifetime": "lifetime_seconds",
    "count_detached": "count_detached",
    "manual_wake": "manual_wake",
}
_SCHEDULE = {
    "disk_every": "disk_seconds",
    "disk_kept": "disk_kept",
    "full_every": "full_seconds",
    "full_kept": "full_kept",
}


def to_timers(message: IdlePolicy | CheckpointSchedule) -> dict[str, Any]:
    """Every timer that this kind of message sets, with the default for what it leaves out."""
    names = _IDLE if isinstance(message, IdlePolicy) else _SCHEDULE
    timers = {name: getattr(Timers(), name) for name in names.values()}
    for field, value in message.ListFields():
        name = names[field.name]
        if name.endswith("_seconds"):
            check_range(f"{field.name} in seconds", value.seconds, 0, limits.MAX_TIMER_SECONDS)
            if value.nanos:
                raise InvalidArgumentError(f"{field.name} must be whole seconds")
        elif name.endswith("_kept"):
            check_range(field.name, value, 1, limits.MAX_CHECKPOINTS_KEPT)
        timers[name] = getattr(value, "seconds", value)
    return timers


def to_messages(timers: Timers) -> tuple[IdlePolicy, CheckpointSchedule]:
    def values(names: dict[str, str]) -> dict[str, Any]:
        return {
            field: timedelta(seconds=getattr(timers, name))
            if name.endswith("_seconds")
            else getattr(timers, name)
            for field, name in names.items()
        }

    return IdlePolicy(**values(_IDLE)), CheckpointSchedule(**values(_SCHEDULE))
