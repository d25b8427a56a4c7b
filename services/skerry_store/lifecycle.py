"""A sandbox's lifecycle. Every change of state in the database goes through this table."""

from enum import StrEnum, auto


class State(StrEnum):
    CREATING = auto()
    RUNNING = auto()
    FAILED = auto()
    DELETING = auto()
    DELETED = auto()


class Event(StrEnum):
    STARTED = auto()
    # The create failed. What it made is removed by its node, now or when that next connects.
    START_FAILED = auto()
    # The API has told its caller that the create failed, without knowing how far it got.
    ABANDONED = auto()
    DIED = auto()
    DELETE_REQUESTED = auto()
    REMOVED = auto()


# For each event: the states in which it counts, and the state that it leads to.
TRANSITIONS: dict[Event, tuple[frozenset[State], State]] = {
    Event.STARTED: (frozenset({State.CREATING}), State.RUNNING),
    Event.START_FAILED: (frozenset({State.CREATING}), State.DELETED),
    Event.ABANDONED: (frozenset({State.CREATING}), State.DELETING),
    # The report of a death can overtake the recording of the start.
    Event.DIED: (frozenset({State.CREATING, State.RUNNING}), State.FAILED),
    Event.DELETE_REQUESTED: (
        frozenset({State.CREATING, State.RUNNING, State.FAILED}),
        State.DELETING,
    ),
    Event.REMOVED: (frozenset({State.DELETING}), State.DELETED),
}
