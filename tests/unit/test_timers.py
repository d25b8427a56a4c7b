from datetime import UTC, datetime, timedelta

import pytest

from skerry.v1.sandbox_pb2 import Deadline
from skerry_store.lifecycle import State
from skerry_store.timers import Chore, Timers, Times, deadline_of_run, next_alarm

START = datetime(2030, 1, 1, tzinfo=UTC)
TIMES = Times(*[START] * 5, deadline=None)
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
        (Timers(kept_seconds=5), State.SUSPENDED, 0, Chore.END_LIFE, 5),
        (Timers(kept_seconds=5), State.RUNNING, 0, Chore.SUSPEND, 6 * 3600),
    ],
)
def test_what_comes_next(timers, state, now, chore, due):
    alarm = next_alarm(timers, state, TIMES, START + timedelta(seconds=now))
    assert (alarm.chore, alarm.time) == (chore, START + timedelta(seconds=due))


def test_nothing_is_due_for_a_suspended_sandbox_by_default():
    assert next_alarm(Timers(), State.SUSPENDED, TIMES, START) is None


@pytest.mark.parametrize(
    ("action", "state", "chore"),
    [
        (Deadline.ACTION_DELETE, State.RUNNING, Chore.END_LIFE),
        (Deadline.ACTION_DELETE, State.FAILED, Chore.END_LIFE),
        (Deadline.ACTION_SUSPEND, State.PAUSED, Chore.END_RUN),
        (Deadline.ACTION_SUSPEND, State.FAILED, None),
    ],
)
def test_a_deadline_ends_the_run_or_the_sandbox(action, state, chore):
    alarm = next_alarm(Timers(deadline_action=action), state, TIMES._replace(deadline=START), START)
    assert (alarm and alarm.chore) == chore


def test_a_resume_begins_a_new_run_and_a_reboot_does_not():
    timers = Timers(first_run_seconds=10, later_run_seconds=20)

    def seconds(state, times):
        return (deadline_of_run(timers, state, times, START) - START).seconds

    assert [seconds(state, TIMES) for state in (State.CREATING, State.RESUMING)] == [10, 20]
    assert seconds(State.RESUMING, TIMES._replace(deadline=START + timedelta(seconds=3))) == 3
