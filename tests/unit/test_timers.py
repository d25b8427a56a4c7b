from datetime import UTC, datetime, timedelta

import pytest

from skerry_store.lifecycle import State
from skerry_store.timers import Chore, Timers, Times, next_alarm

START = datetime(2030, 1, 1, tzinfo=UTC)
ALL = Timers(pause_seconds=10, suspend_seconds=20, delete_seconds=40, full_seconds=15)


@pytest.mark.parametrize(
    ("timers", "state", "now", "chore", "due"),
    [
        (Timers(), State.RUNNING, 0, Chore.SUSPEND, 6 * 3600),
        (ALL, State.RUNNING, 0, Chore.PAUSE, 10),
        (ALL, State.PAUSED, 11, Chore.SUSPEND, 20),
        (ALL, State.SUSPENDED, 21, Chore.DELETE, 40),
        (ALL, State.FAILED, 0, Chore.DELETE, 40),
        # After an outage, it does not go through the steps that it missed.
        (ALL, State.RUNNING, 99, Chore.DELETE, 40),
        (ALL, State.RUNNING, 16, Chore.FULL_CHECKPOINT, 15),
    ],
)
def test_what_comes_next(timers, state, now, chore, due):
    alarm = next_alarm(timers, state, Times(*[START] * 4), START + timedelta(seconds=now))
    assert (alarm.chore, alarm.time) == (chore, START + timedelta(seconds=due))


def test_nothing_is_due_for_a_suspended_sandbox_by_default():
    assert next_alarm(Timers(), State.SUSPENDED, Times(*[START] * 4), START) is None
