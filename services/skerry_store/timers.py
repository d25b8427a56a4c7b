"""A sandbox's idle policy and schedule, and what they call for next. It does no I/O."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from skerry import limits
from skerry_store.lifecycle import HAS_VM, SETTLED, State


@dataclass(frozen=True)
class Timers:
    """0 seconds means never."""

    pause_seconds: int = 0
    suspend_seconds: int = limits.DEFAULT_SUSPEND_SECONDS
    delete_seconds: int = 0
    lifetime_seconds: int = 0
    count_detached: bool = False
    manual_wake: bool = False
    disk_seconds: int = 0
    disk_kept: int = limits.DEFAULT_DISK_CHECKPOINTS_KEPT
    full_seconds: int = 0
    full_kept: int = limits.DEFAULT_FULL_CHECKPOINTS_KEPT


class Times(NamedTuple):
    """When each of the timers last began to count."""

    created: datetime
    active: datetime
    disk_checkpoint: datetime
    full_checkpoint: datetime


class Chore(Enum):
    """Of several that are due, the first here is done, as it leaves the least for the rest."""

    END_LIFE = auto()
    DELETE = auto()
    FULL_CHECKPOINT = auto()
    DISK_CHECKPOINT = auto()
    SUSPEND = auto()
    PAUSE = auto()


class Alarm(NamedTuple):
    time: datetime
    chore: Chore
    seconds: int


def next_alarm(timers: Timers, state: State, times: Times, now: datetime) -> Alarm | None:
    running = {State.RUNNING}
    table = (
        (Chore.END_LIFE, SETTLED, times.created, timers.lifetime_seconds),
        (Chore.DELETE, SETTLED, times.active, timers.delete_seconds),
        (Chore.FULL_CHECKPOINT, running, times.full_checkpoint, timers.full_seconds),
        (Chore.DISK_CHECKPOINT, running, times.disk_checkpoint, timers.disk_seconds),
        (Chore.SUSPEND, HAS_VM, times.active, timers.suspend_seconds),
        (Chore.PAUSE, running, times.active, timers.pause_seconds),
    )
    alarms = [
        Alarm(start + timedelta(seconds=seconds), chore, seconds)
        for chore, states, start, seconds in table
        if seconds and state in states
    ]
    return min(alarms, key=lambda alarm: max(alarm.time, now), default=None)
