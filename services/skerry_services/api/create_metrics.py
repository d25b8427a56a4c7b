"""A create's metrics. They are read from its trace, once its caller has had the answer."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

from skerry.errors import NO_CAPACITY, SkerryError
from skerry.v1.trace_pb2 import Span, Trace
from skerry_common import metrics

# A span's name may come from a node, so no other becomes an attribute.
PHASES = (
    *("authenticate", "audit", "record", "place", "claim", "template", "fetch", "network"),
    *("disk", "volume", "queue", "policy", "vmm_start", "boot", "restore", "wake"),
)
_CALLERS_FAULTS = ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION")
# From half a millisecond to 93 s, each 1.41 times the last, so a quantile is within that factor.
_BUCKETS = [float(f"{0.0005 * 2 ** (step / 2):.3g}") for step in range(36)]

_CREATES = metrics.Tally(
    "skerry.sandbox.creates",
    "Creates, by what a warm pool had for them or by why they failed",
    ("skerry.outcome",),
    product(("warm", "spare", "miss", "unpooled", "no_capacity", "refused", "failed")),
)
_SECONDS = metrics.meter.create_histogram(
    "skerry.sandbox.create.duration",
    unit="s",
    description="From a valid create request to a sandbox that can run a command",
    explicit_bucket_boundaries_advisory=_BUCKETS,
)
_PHASE_SECONDS = metrics.meter.create_histogram(
    "skerry.sandbox.create.phase.duration",
    unit="s",
    description="The time of a successful create in each phase that it had",
    explicit_bucket_boundaries_advisory=_BUCKETS,
)


@dataclass
class Create:
    """Filled in as it goes."""

    could_use_pool: bool
    seconds: float = 0
    vmm: str = ""
    error: SkerryError | None = field(default_factory=lambda: SkerryError("it was cut short"))


def record(create: Create, trace: Trace) -> None:
    if not metrics.is_on():
        return
    phases = seconds_by_phase(trace)
    outcome = outcome_of(create, phases)
    _CREATES.add(outcome)
    if create.error:
        _SECONDS.record(create.seconds, {"error.type": create.error.code.name})
        return
    _SECONDS.record(create.seconds, {"skerry.vmm": create.vmm, "skerry.outcome": outcome})
    for phase, seconds in phases.items():
        _PHASE_SECONDS.record(seconds, {"skerry.phase": phase})


def outcome_of(create: Create, phases: Mapping[str, float]) -> str:
    if create.error:
        if create.error.reason == NO_CAPACITY:
            return "no_capacity"
        return "refused" if create.error.code.name in _CALLERS_FAULTS else "failed"
    if not create.could_use_pool:
        return "unpooled"
    # A slot has its disk already. One that had gone bad is a miss too.
    if "disk" in phases:
        return "miss"
    return "warm" if "claim" in phases else "spare"


def seconds_by_phase(trace: Trace) -> dict[str, float]:
    """A phase within another, such as the boot that makes a base snapshot, is that one's time."""
    children: dict[str, list[Span]] = defaultdict(list)
    for span in trace.spans:
        children[span.parent_span_id].append(span)
    seconds: dict[str, float] = defaultdict(float)
    ids = {span.span_id for span in trace.spans}
    waiting = [span for span in trace.spans if span.parent_span_id not in ids]
    while waiting:
        span = waiting.pop()
        if span.name in PHASES:
            elapsed_ns = span.end_time.ToNanoseconds() - span.start_time.ToNanoseconds()
            seconds[span.name] += max(elapsed_ns, 0) / 1e9
        else:
            waiting += children.pop(span.span_id, ())
    return dict(seconds)
