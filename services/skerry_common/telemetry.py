"""OpenTelemetry set-up, and the spans that travel back to the caller.

Spans are exported over OTLP when the standard `OTEL_*` variables name a collector. Apart from
that, every service returns the spans of a call with its answer, so the API ends a create holding
the whole trace, and `skerry trace` needs no collector.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from importlib.metadata import entry_points, version
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from skerry.v1 import trace_pb2
from skerry_common import metrics

_tracer = trace.get_tracer("skerry")
_log = logging.getLogger(__name__)
_service = ""
_collected: ContextVar[trace_pb2.Trace | None] = ContextVar("collected", default=None)


def configure(service: str, *, for_prometheus: bool) -> Callable[[], None]:
    """Returns what flushes the exporters."""
    global _service
    _service = service
    # A disabled SDK would also give no span ids, and those are needed without a collector.
    disabled = os.environ.pop("OTEL_SDK_DISABLED", "").lower() == "true"
    prefix = os.environ.get("OTEL_SERVICE_NAME") or "skerry"
    resource = Resource.create(
        {"service.name": f"{prefix}-{service}", "service.version": version("skerry")}
    )
    tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
    trace.set_tracer_provider(tracers)
    shutdowns: list[Callable[[], object]] = [tracers.shutdown]
    for span_exporter in () if disabled else _span_exporters():
        tracers.add_span_processor(BatchSpanProcessor(span_exporter))
    module = None if disabled else _exporter_module("METRICS", "metric_exporter")
    if module or for_prometheus:
        exporter = module and module.OTLPMetricExporter()
        shutdowns.append(metrics.start(resource, exporter, for_prometheus=for_prometheus))

    def flush() -> None:
        for shutdown in shutdowns:
            shutdown()

    return flush


def service_name() -> str:
    return _service


def _span_exporters() -> Iterator[SpanExporter]:
    if module := _exporter_module("TRACES", "trace_exporter"):
        yield module.OTLPSpanExporter()
    for name in sorted(_chosen("TRACES") - {"otlp", "none"}):
        if installed := entry_points(group="opentelemetry_traces_exporter", name=name):
            yield installed[name].load()()
        else:
            _log.warning("OTEL_TRACES_EXPORTER names %r, which is not installed", name)


def _chosen(signal: str) -> set[str]:
    return set(os.environ.get(f"OTEL_{signal}_EXPORTER", "").replace(",", " ").split())


def _exporter_module(signal: str, name: str) -> Any:
    def setting(key: str) -> str:
        prefix = "OTEL_EXPORTER_OTLP"
        return os.environ.get(f"{prefix}_{signal}_{key}") or os.environ.get(f"{prefix}_{key}", "")

    endpoint = setting("ENDPOINT")
    if "otlp" not in (_chosen(signal) or {"otlp" if endpoint else "none"}):
        return None
    # The specification's default is HTTP, which never works against gRPC's standard port.
    protocol = setting("PROTOCOL") or ("grpc" if endpoint.rstrip("/").endswith(":4317") else "http")
    transport = "grpc" if protocol == "grpc" else "http"
    return import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{name}")


@contextmanager
def span(name: str, remote_parent: Mapping[str, str] | None = None) -> Iterator[trace.Span]:
    """With `remote_parent`, a W3C trace context, this is the span of a call being served."""
    context = None if remote_parent is None else propagate.extract(remote_parent)
    kind = trace.SpanKind.INTERNAL if remote_parent is None else trace.SpanKind.SERVER
    parent = trace.get_current_span(context).get_span_context()
    collected, started_ns, failed = _collected.get(), time.time_ns(), True
    with _tracer.start_as_current_span(name, context, kind, start_time=started_ns) as current:
        try:
            yield current
            failed = False
        finally:
            if collected is not None:
                identity = current.get_span_context()
                collected.trace_id = f"{identity.trace_id:032x}"
                record = collected.spans.add(
                    span_id=f"{identity.span_id:016x}",
                    parent_span_id=f"{parent.span_id:016x}" if parent.is_valid else "",
                    name=name,
                    service=_service,
                    failed=failed,
                )
                record.start_time.FromNanoseconds(started_ns)
                record.end_time.FromNanoseconds(time.time_ns())


@contextmanager
def collecting() -> Iterator[trace_pb2.Trace]:
    """Gathers the spans that end in this block, its tasks, and the services that it calls."""
    collected = trace_pb2.Trace()
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def gathered() -> trace_pb2.Trace:
    """What the call being served has gathered. It is whole once the call's task is done."""
    return _collected.get() or trace_pb2.Trace()


def serialize(collected: trace_pb2.Trace, max_bytes: int) -> bytes:
    """Leaves out the earliest spans until the rest fit. A parent ends after its children."""
    while collected.spans and collected.ByteSize() > max_bytes:
        later = collected.spans[len(collected.spans) // 4 + 1 :]
        collected = trace_pb2.Trace(trace_id=collected.trace_id, spans=later)
    return collected.SerializeToString()


def absorb(remote: trace_pb2.Trace, sent_ns: int) -> None:
    """Adds a callee's spans. If its clock puts them outside the call, they are centred in it."""
    collected = _collected.get()
    if collected is None or not remote.spans:
        return
    received_ns = time.time_ns()
    first = min(each.start_time.ToNanoseconds() for each in remote.spans)
    last = max(each.end_time.ToNanoseconds() for each in remote.spans)
    if first < sent_ns or last > received_ns:
        shift_ns = (sent_ns + received_ns - first - last) // 2
        for each in remote.spans:
            for stamp in (each.start_time, each.end_time):
                stamp.FromNanoseconds(stamp.ToNanoseconds() + shift_ns)
    collected.spans.extend(remote.spans)


def outgoing_context() -> dict[str, str]:
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier


def current_trace_id() -> str:
    identity = trace.get_current_span().get_span_context()
    return f"{identity.trace_id:032x}" if identity.is_valid else ""
