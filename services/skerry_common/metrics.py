"""Metrics: OpenTelemetry's instruments, which do nothing until `start` gives them a reader.

An attribute's values must come from a list in this code, or be a node's name. Nothing that a guest
or a tenant chose may become one. `docs/observability.md` lists every metric.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opentelemetry import metrics
from opentelemetry.sdk.resources import Resource

Reading = tuple[float, Mapping[str, str]]

# The default of 2,000 would fold a large fleet's nodes into one series.
_MAX_READINGS = 50_000

meter = metrics.get_meter("skerry")
_is_on = False


def start(resource: Resource, exporter: Any, *, for_prometheus: bool) -> Callable[[], object]:
    """Returns what flushes the exporter."""
    from opentelemetry.sdk.metrics import MeterProvider, ObservableGauge
    from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

    global _is_on
    _is_on = True
    limits: Any = {ObservableGauge: _MAX_READINGS}
    readers: list[MetricReader] = []
    if exporter:
        readers.append(PeriodicExportingMetricReader(exporter, cardinality_limits=limits))
    if for_prometheus:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader

        readers.append(PrometheusMetricReader(scope_info_enabled=False, cardinality_limits=limits))
    provider = MeterProvider(readers, resource, shutdown_on_exit=False)
    metrics.set_meter_provider(provider)
    return provider.shutdown


def is_on() -> bool:
    return _is_on


def gauge(
    name: str, description: str, read: Callable[[], Iterable[Reading]], unit: str = ""
) -> None:
    """`read` is called for each scrape or export, in another thread."""

    def observe(options: metrics.CallbackOptions) -> list[metrics.Observation]:
        return [metrics.Observation(value, attributes) for value, attributes in read()]

    meter.create_observable_gauge(name, [observe], unit, description)


class Tally:
    """A counter that is cheap enough for any path: OpenTelemetry only reads it.

    What is `expected` is there from the start, at 0. Prometheus cannot see the rise by which a
    series first appears, and so would miss the first of anything rare.
    """

    def __init__(
        self,
        name: str,
        description: str,
        attributes: Sequence[str],
        expected: Iterable[tuple[str, ...]] = (),
    ) -> None:
        self._attributes = attributes
        self._counts = Counter(dict.fromkeys(expected, 0))
        meter.create_observable_counter(name, [self._observe], description=description)

    def add(self, *values: str) -> None:
        self._counts[values] += 1

    def _observe(self, options: metrics.CallbackOptions) -> list[metrics.Observation]:
        return [
            metrics.Observation(count, dict(zip(self._attributes, values, strict=True)))
            for values, count in self._counts.copy().items()
        ]
