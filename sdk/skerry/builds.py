"""Builds of templates, and their logs. `client.templates.build` begins one and waits for it."""

import builtins
import uuid
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from skerry import _messages
from skerry._deriving import blocking
from skerry._transport import Transport
from skerry.errors import UnavailableError
from skerry.v1 import template_pb2 as pb


@dataclass(frozen=True)
class Build:
    """`state` is `waiting`, `running`, `succeeded`, `failed` or `cancelled`."""

    id: str
    name: str
    state: str
    template: str
    failure: str
    failure_output: str
    create_time: datetime
    end_time: datetime | None

    @classmethod
    def from_message(cls, message: pb.Build) -> Self:
        return cls(
            id=message.id,
            name=message.name,
            state=_messages.enum_name(pb.Build.State, message.state),
            template=message.template,
            failure=message.failure,
            failure_output=message.failure_output,
            create_time=message.create_time.ToDatetime(UTC),
            end_time=message.end_time.ToDatetime(UTC) if message.HasField("end_time") else None,
        )


class AsyncBuilds:
    """A build is named by its id, or by its template's name if it is the newest of that."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def get(self, build: str) -> Build:
        request = _messages.build(pb.GetBuildRequest, build=build)
        return Build.from_message(await self._transport.call_repeating("GetBuild", request))

    async def list(self, name: str | None = None) -> builtins.list[Build]:
        """Returns the project's builds or one template's, newest first."""
        request = _messages.build(pb.ListBuildsRequest, name=name)
        found = await self._transport.pages("ListBuilds", request, "builds")
        return [Build.from_message(each) for each in found]

    async def watch(self, build: str, on_log: Callable[[str], object] | None = None) -> Build:
        """Passes on its log from the beginning, in pieces, and returns when it has ended."""
        request = pb.WatchBuildRequest(build=(await self.get(build)).id)

        async def attempt() -> Build:
            async with aclosing(self._transport.stream("WatchBuild", request)) as events:
                async for event in events:
                    if event.HasField("end"):
                        return Build.from_message(event.end)
                    if on_log and event.sequence > request.after + 1:
                        on_log("\n[some of the log is no longer kept]\n")
                    if on_log:
                        on_log(event.log)
                    request.after = event.sequence
            raise UnavailableError("the build's log ended early; watch it again")

        return await self._transport.repeating(attempt)

    async def cancel(self, build: str) -> Build:
        """Its finished steps stay in the cache."""
        request = _messages.build(pb.CancelBuildRequest, build=build, request_id=str(uuid.uuid4()))
        return Build.from_message(await self._transport.call_repeating("CancelBuild", request))


class Builds:
    def __init__(self, inner: AsyncBuilds) -> None:
        self._inner = inner

    get = blocking(AsyncBuilds.get)
    list = blocking(AsyncBuilds.list)
    watch = blocking(AsyncBuilds.watch)
    cancel = blocking(AsyncBuilds.cancel)
