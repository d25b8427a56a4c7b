"""What a measure finds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    name: str
    samples_ms: Sequence[float]

    @property
    def p50(self) -> float:
        return statistics.median(self.samples_ms)

    def percentile(self, percent: int) -> float:
        """Always a time that was seen: with fewer than 100 samples, p99 is the slowest."""
        return sorted(self.samples_ms)[math.ceil(len(self.samples_ms) * percent / 100) - 1]


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None

    @property
    def is_met(self) -> bool | None:
        return None if self.at_most is None else self.value <= self.at_most


@dataclass(frozen=True)
class Phase:
    name: str
    service: str
    depth: int
    start_ms: float
    duration_ms: float


@dataclass(frozen=True)
class Result:
    method: str
    timings: Sequence[Timing]
    figures: Sequence[Figure]
    phases: dict[str, list[Phase]] = field(default_factory=dict)
    # The messages of the creates that failed, each once.
    errors: Sequence[str] = ()


def ratio(name: str, timing: Timing, beside: Timing, at_most: float | None = None) -> Figure:
    return Figure(name, timing.p50 / beside.p50, "", at_most)
