"""A sandbox's idle policy, deadline and schedule, and what they call for next. It does no I/O."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from skerry import limits
from skerry.v1.sandbox_pb2 import Deadline
from skerry_store.lifecycle import HAS_VM, SETTLED, State


@dataclass(frozen=True)
class Timers:
    """0 seconds means never."""

    pause_seconds: int = 0
    suspend_seconds: int = limits.DEFAULT_SUSPEND_SECONDS
    delete_seconds: int = 0
    lifetime_seconds: int = 0
    kept_seconds: int = 0
    count_detached: bool = False
    manual_wake: bool = False
    disk_seconds: int = 0
    disk_kept: int = limits.DEFAULT_DISK_CHECKPOINTS_KEPT
    full_seconds: int = 0
    full_kept: int = limits.DEFAULT_FULL_CHECKPOINTS_KEPT
    first_run_seconds: int = 0
    later_run_seconds: int = 0
    deadline_action: int = Deadline.ACTION_UNSPECIFIED

    @property
    def deadline_suspends(self) -> bool:
        return self.deadline_action in (Deadline.ACTION_SUSPEND, Deadline.ACTION_SUSPEND_DISK)


class Times(NamedTuple):
    """When each of the timers last began to count."""

    created: datetime
    active: datetime
    disk_checkpoint: datetime
    full_checkpoint: datetime
    state: datetime
    # This one is an end, and not a beginning.
    deadline: datetime | None


class Chore(Enum):
    """Of several that are due, the first here is done, as it leaves the least for the rest."""

    END_LIFE = auto()
    DELETE = auto()
    END_RUN = auto()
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
        (Chore.END_LIFE, {State.SUSPENDED}, times.state, timers.kept_seconds),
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
    if times.deadline and state in (HAS_VM if timers.deadline_suspends else SETTLED):
        chore = Chore.END_RUN if timers.deadline_suspends else Chore.END_LIFE
        alarms.append(Alarm(times.deadline, chore, 0))
    return min(alarms, key=lambda alarm: (max(alarm.time, now), alarm.chore.value), default=None)


def deadline_of_run(timers: Timers, state: State, times: Times, now: datetime) -> datetime | None:
    """For a sandbox that is getting a VM. A reboot or a rollback does not begin a new run."""
    if times.deadline and times.deadline > now:
        return times.deadline
    later_seconds = 0 if state == State.CREATING else timers.later_run_seconds
    seconds = later_seconds or timers.first_run_seconds
    return now + timedelta(seconds=seconds) if seconds else None
