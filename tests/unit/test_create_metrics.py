import pytest

from skerry import errors
from skerry.v1.trace_pb2 import Trace
from skerry_services.api.create_metrics import Create, outcome_of, seconds_by_phase


def trace(*spans):
    """Each is its id, its parent's, its name, its start and its end."""
    made = Trace()
    for id, parent, name, start, end in spans:
        span = made.spans.add(span_id=id, parent_span_id=parent, name=name)
        span.start_time.seconds, span.end_time.seconds = start, end
    return made


def test_time_counts_once_in_the_outermost_phase_and_a_second_try_adds_to_it():
    first_use = trace(
        ("4", "3", "wake", 2, 8),
        ("3", "2", "GetBaseSnapshot", 1, 9),
        ("2", "1", "template", 1, 9),
        ("5", "1", "wake", 9, 10),
        ("6", "1", "wake", 10, 12),
        ("1", "the caller's", "CreateSandbox", 0, 12),
    )
    assert seconds_by_phase(first_use) == {"template": 8, "wake": 3}


def test_a_nodes_spans_add_no_label_no_negative_time_and_no_endless_walk():
    odd = trace(
        ("1", "", "CreateSandbox", 0, 5),
        ("2", "1", "any text at all", 1, 2),
        ("1", "2", "a loop", 1, 2),
        ("3", "2", "disk", 4, 1),
    )
    assert seconds_by_phase(odd) == {"disk": 0}


@pytest.mark.parametrize(
    ("could_use_pool", "phases", "error", "outcome"),
    [
        (True, "claim", None, "warm"),
        (True, "restore wake", None, "spare"),
        (True, "disk restore wake", None, "miss"),
        (True, "claim disk restore wake", None, "miss"),
        (False, "disk restore wake", None, "unpooled"),
        (True, "place", errors.ResourceExhaustedError("", errors.NO_CAPACITY), "no_capacity"),
        (True, "place", errors.FailedPreconditionError("", "NO_NODE_FITS"), "refused"),
        (True, "disk", errors.ResourceExhaustedError("", "DISK_FULL"), "failed"),
        (True, "place", errors.UnavailableError("", "NO_NODE"), "failed"),
    ],
)
def test_outcomes(could_use_pool, phases, error, outcome):
    create = Create(could_use_pool, error=error)
    assert outcome_of(create, dict.fromkeys(phases.split(), 1)) == outcome
