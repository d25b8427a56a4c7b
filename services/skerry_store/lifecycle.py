"""A sandbox's lifecycle. Every change of state in the database goes through these tables."""

from enum import StrEnum, auto

from skerry.errors import FailedPreconditionError


class State(StrEnum):
    CREATING = auto()
    RUNNING = auto()
    PAUSED = auto()
    SUSPENDED = auto()
    RESUMING = auto()
    FAILED = auto()
    DELETING = auto()
    DELETED = auto()


class Event(StrEnum):
    STARTED = auto()
    # The create failed. What it made is removed by its node, now or when that next connects.
    START_FAILED = auto()
    # The API has told its caller that the create failed, without knowing how far it got.
    ABANDONED = auto()
    PAUSED = auto()
    UNPAUSED = auto()
    SUSPENDED = auto()
    # It is to have a new VM, in place of any that it has.
    REPLACING = auto()
    # That failed, and it still has the snapshot that it was suspended to.
    STAYED_SUSPENDED = auto()
    DIED = auto()
    # Its node was lost and has come back, with the VM still there.
    FOUND_RUNNING = auto()
    FOUND_PAUSED = auto()
    DELETE_REQUESTED = auto()
    REMOVED = auto()


class Verb(StrEnum):
    """What can be asked of a sandbox that exists."""

    PAUSE = auto()
    SUSPEND = auto()
    RESUME = auto()
    REBOOT = auto()
    ROLLBACK = auto()
    CHECKPOINT = auto()
    FORK = auto()
    # Deletes it, unless it turns out to be in use.
    EXPIRE = auto()
    # Takes it off its node.
    MOVE = auto()
    # Starts it again elsewhere, if its node is still lost.
    RESTORE = auto()


_STARTING = frozenset({State.CREATING, State.RESUMING})
HAS_VM = frozenset({State.RUNNING, State.PAUSED})
AWAKE = _STARTING | HAS_VM
ASLEEP = frozenset({State.PAUSED, State.SUSPENDED})
SETTLED = HAS_VM | ASLEEP | {State.FAILED}

# For each event: the states in which it counts, and the state that it leads to.
TRANSITIONS: dict[Event, tuple[frozenset[State], State]] = {
    Event.STARTED: (_STARTING, State.RUNNING),
    Event.START_FAILED: (frozenset({State.CREATING}), State.DELETED),
    Event.ABANDONED: (frozenset({State.CREATING}), State.DELETING),
    Event.PAUSED: (frozenset({State.RUNNING}), State.PAUSED),
    Event.UNPAUSED: (frozenset({State.PAUSED}), State.RUNNING),
    Event.SUSPENDED: (HAS_VM, State.SUSPENDED),
    Event.REPLACING: (SETTLED, State.RESUMING),
    Event.STAYED_SUSPENDED: (frozenset({State.RESUMING}), State.SUSPENDED),
    # The report of a death can overtake the recording of the start.
    Event.DIED: (_STARTING | HAS_VM, State.FAILED),
    Event.FOUND_RUNNING: (frozenset({State.FAILED}), State.RUNNING),
    Event.FOUND_PAUSED: (frozenset({State.FAILED}), State.PAUSED),
    Event.DELETE_REQUESTED: (_STARTING | SETTLED, State.DELETING),
    Event.REMOVED: (frozenset({State.DELETING}), State.DELETED),
}

# For each verb: the states in which it has work to do, and the one in which it is done already.
# A sandbox is resuming only while the operation that made it so is the one being carried out.
_RULES: dict[Verb, tuple[frozenset[State], State | None]] = {
    Verb.PAUSE: (frozenset({State.RUNNING}), State.PAUSED),
    Verb.SUSPEND: (HAS_VM, State.SUSPENDED),
    Verb.RESUME: (ASLEEP | {State.RESUMING}, State.RUNNING),
    Verb.REBOOT: (SETTLED | {State.RESUMING}, None),
    Verb.ROLLBACK: (SETTLED | {State.RESUMING}, None),
    Verb.CHECKPOINT: (SETTLED, None),
    Verb.FORK: (SETTLED, None),
    Verb.EXPIRE: (SETTLED, None),
    Verb.MOVE: (SETTLED | {State.RESUMING}, State.DELETING),
    Verb.RESTORE: (SETTLED | {State.RESUMING}, State.DELETING),
}
_REMEDIES = {
    State.SUSPENDED: "; resume it first",
    State.FAILED: "; reboot it from its disk, roll it back, or delete it",
}


def has_work(verb: Verb, state: State, sandbox_id: str) -> bool:
    """False if it is done already. Raises if it cannot be done."""
    sources, done = _RULES[verb]
    if state != done and state not in sources:
        raise refusal(verb, state, sandbox_id)
    return state != done


def refusal(what: str, state: State, sandbox_id: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"sandbox {sandbox_id} is {state}, so {what} is not possible{_REMEDIES.get(state, '')}",
        "WRONG_STATE",
    )
