"""Lifecycle events: every change of a sandbox's state, and every checkpoint taken or deleted."""

import builtins
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from skerry import errors
from skerry._deriving import blocking, iterating
from skerry._messages import build, enum_name
from skerry._transport import Transport
from skerry.v1 import event_pb2, sandbox_pb2


@dataclass(frozen=True)
class Event:
    """`protos/skerry/v1/event.proto` describes each field. Kinds and states are in lower case."""

    sequence: int
    time: datetime
    kind: str
    sandbox: str
    name: str
    state: str
    previous_state: str
    failure: str
    checkpoint: str
    age_seconds: float

    @classmethod
    def from_message(cls, message: event_pb2.Event) -> Self:
        return cls(
            sequence=message.sequence,
            time=message.time.ToDatetime(UTC),
            kind=enum_name(event_pb2.Event.Kind, message.kind),
            sandbox=message.sandbox,
            name=message.name,
            state=_state(message.state),
            previous_state=_state(message.previous_state),
            failure=message.failure,
            checkpoint=message.checkpoint,
            age_seconds=message.age.ToTimedelta().total_seconds(),
        )


class AsyncEvents:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self, *, sandbox: str | None = None, limit: int = 1000) -> builtins.list[Event]:
        """Returns the last `limit` events, or with 0 all that are kept, oldest first."""
        if limit < 0:
            raise errors.InvalidArgumentError(f"limit cannot be {limit}; give 0 or more")
        request = build(event_pb2.ListEventsRequest, sandbox=sandbox)
        found = await self._transport.pages("ListEvents", request, "events", limit)
        return [Event.from_message(event) for event in reversed(found)]

    async def follow(
        self, *, sandbox: str | None = None, after: int | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yields the events after sequence `after`, or from the first read on, and never ends.

        An outage loses none and repeats none.
        """
        request = build(event_pb2.WatchEventsRequest, sandbox=sandbox, after=after)
        while True:
            start, events = await self._transport.open_stream("WatchEvents", request)
            # By its id, a sandbox is still found once it is deleted.
            request.after, request.sandbox = start.sequence, start.sandbox
            with suppress(errors.UnavailableError):
                async with aclosing(events):
                    async for event in events:
                        request.after = event.sequence
                        yield Event.from_message(event)


class Events:
    def __init__(self, inner: AsyncEvents) -> None:
        self._inner = inner

    list = blocking(AsyncEvents.list)
    follow = iterating(AsyncEvents.follow)


def _state(number: int) -> str:
    return enum_name(sandbox_pb2.Sandbox.State, number) if number else ""
