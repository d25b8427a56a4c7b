"""What the trace of a create says about it."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta

from skerry import Span, Trace
from skerry_stack.bench.results import Phase

# The time in these is the VMM's or the guest's own.
_NOT_THE_SERVICES = ("vmm_start", "restore", "resume", "wake")
_MILLISECOND = timedelta(milliseconds=1)

# A span's name and service, after those of the spans around it.
_Path = tuple[tuple[str, str], ...]


def is_hit(trace: Trace) -> bool:
    """A claim that fails is followed by a restore."""
    return {span.name for span in trace.spans} & {"claim", "restore"} == {"claim"}


def wake_ms(trace: Trace) -> float:
    return _covered_ms(trace, ("wake",))


def services_ms(trace: Trace) -> float:
    return _duration_ms(_root(trace)) - _covered_ms(trace, _NOT_THE_SERVICES)


def phases(traces: Sequence[Trace]) -> list[Phase]:
    """The medians of each span that most of the traces have, in the order of a waterfall."""
    seen: dict[_Path, list[tuple[float, float]]] = {}
    for trace in traces:
        root, own = _root(trace), dict[_Path, tuple[float, float]]()
        for path, span in _walk(trace, root, ()):
            start_ms = (span.start_time - root.start_time) / _MILLISECOND
            # A step that was repeated counts as one, from its first start.
            start_ms, so_far_ms = own.get(path, (start_ms, 0))
            own[path] = start_ms, so_far_ms + _duration_ms(span)
        for path, times in own.items():
            seen.setdefault(path, []).append(times)
    usual = {
        path: Phase(*path[-1], len(path) - 1, *map(statistics.median, zip(*times, strict=True)))
        for path, times in seen.items()
        if len(times) * 2 > len(traces)
    }

    def place(path: _Path) -> list[tuple[float, tuple[str, str]]]:
        return [(usual[path[: n + 1]].start_ms, step) for n, step in enumerate(path)]

    return [usual[path] for path in sorted(usual, key=place)]


def _walk(trace: Trace, span: Span, above: _Path) -> Iterator[tuple[_Path, Span]]:
    path = (*above, (span.name.rpartition("/")[2], span.service))
    yield path, span
    for child in sorted(trace.spans, key=_bounds):
        if child.parent_span_id == span.span_id:
            yield from _walk(trace, child, path)


def _root(trace: Trace) -> Span:
    ids = {span.span_id for span in trace.spans}
    return max((span for span in trace.spans if span.parent_span_id not in ids), key=_duration_ms)


def _covered_ms(trace: Trace, names: Collection[str]) -> float:
    """Where spans overlap, the time counts once."""
    (reached, last), total = _bounds(_root(trace)), timedelta()
    for start, end in sorted(_bounds(span) for span in trace.spans if span.name in names):
        total += max(min(end, last) - max(start, reached), timedelta())
        reached = max(reached, end)
    return total / _MILLISECOND


def _bounds(span: Span) -> tuple[datetime, datetime]:
    return span.start_time, span.end_time


def _duration_ms(span: Span) -> float:
    return (span.end_time - span.start_time) / _MILLISECOND
