"""Where the time of a create went."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from skerry.v1 import trace_pb2


@dataclass(frozen=True)
class Span:
    """`protos/skerry/v1/trace.proto` describes each field."""

    span_id: str
    parent_span_id: str
    name: str
    service: str
    start_time: datetime
    end_time: datetime
    failed: bool

    @classmethod
    def from_message(cls, message: trace_pb2.Span) -> Self:
        return cls(
            span_id=message.span_id,
            parent_span_id=message.parent_span_id,
            name=message.name,
            service=message.service,
            start_time=message.start_time.ToDatetime(UTC),
            end_time=message.end_time.ToDatetime(UTC),
            failed=message.failed,
        )


@dataclass(frozen=True)
class Trace:
    """Its spans are in no particular order."""

    trace_id: str
    spans: list[Span]

    @classmethod
    def from_message(cls, message: trace_pb2.Trace) -> Self:
        return cls(message.trace_id, [Span.from_message(span) for span in message.spans])
