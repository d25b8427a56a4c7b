from hypothesis import given
from hypothesis import strategies as st

from skerry.v1.sandbox_pb2 import Sandbox
from skerry_store.lifecycle import TRANSITIONS, Event, State


def replay(events):
    states = [State.CREATING]
    for event in events:
        sources, target = TRANSITIONS[event]
        states.append(target if states[-1] in sources else states[-1])
    return states


histories = st.lists(st.sampled_from(Event), max_size=12)


def test_the_database_and_the_api_use_the_same_words():
    assert {f"STATE_{state.name}" for state in State} | {"STATE_UNSPECIFIED"} == set(
        Sandbox.State.keys()
    )


@given(histories)
def test_any_sandbox_can_be_deleted(events):
    assert replay([*events, Event.DELETE_REQUESTED, Event.REMOVED])[-1] == State.DELETED


@given(histories, histories)
def test_no_late_news_undoes_a_delete(before, after):
    states = replay([*before, Event.DELETE_REQUESTED, *after])[len(before) + 1 :]
    assert set(states) <= {State.DELETING, State.DELETED}


def test_a_death_is_kept_whichever_news_comes_first():
    assert replay([Event.STARTED, Event.DIED])[-1] == State.FAILED
    assert replay([Event.DIED, Event.STARTED])[-1] == State.FAILED
