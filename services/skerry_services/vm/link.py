"""The node's end of its stream to the controller."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc
from tenacity import retry, retry_if_exception_type, wait_random

from skerry import errors
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1.common_pb2 import Failure
from skerry.internal.v1.controller_pb2_grpc import NodeStreamServiceStub
from skerry_common import logs, telemetry
from skerry_common.interceptor import explaining_failures
from skerry_common.tasks import in_background
from skerry_services.vm.commands import Commands
from skerry_services.vm.load import Load
from skerry_services.vm.sandboxes import Sandboxes
from skerry_services.vm.slots import Slots

HEARTBEAT_SECONDS = 4

_log = logging.getLogger(__name__)
_Outbox = asyncio.Queue[pb.JoinRequest | None]


class Link:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        description: pb.Hello,
        sandboxes: Sandboxes,
        slots: Slots,
        load: Load,
        commands: Commands,
        on_welcome: Callable[[], Awaitable[None]],
    ) -> None:
        self._controller = NodeStreamServiceStub(channel)
        self._description = description
        self._sandboxes = sandboxes
        self._slots = slots
        self._load = load
        self._commands = commands
        self._on_welcome = on_welcome
        # With several controllers to try, a few take turns.
        self._complaints: deque[str] = deque(maxlen=8)

    @retry(retry=retry_if_exception_type(errors.UnavailableError), wait=wait_random(0.05, 0.3))
    async def stay_joined(self) -> None:
        """Losing the controller harms no sandbox: the next hello makes up for what it missed."""
        # The queue holds one result per command in flight, and a report or two per machine.
        outbox: _Outbox = asyncio.Queue()
        hello = pb.Hello(sandboxes=self._sandboxes.reports(), slots=self._slots.reports())
        hello.load.CopyFrom(self._load.report_to(outbox.put_nowait))
        hello.MergeFrom(self._description)
        outbox.put_nowait(pb.JoinRequest(hello=hello))
        self._sandboxes.on_report = lambda report: outbox.put_nowait(pb.JoinRequest(report=report))
        self._slots.on_news = outbox.put_nowait
        stream, heart = self._controller.Join(_drain(outbox)), in_background(_beat(outbox))
        try:
            async for message in stream:
                if message.HasField("welcome"):
                    _log.info("joined the controller as node %s", hello.node.name)
                    self._complaints.clear()
                    await self._on_welcome()
                elif message.command.HasField("lease"):
                    in_background(self._commands.extend_lease(message.command.lease))
                else:
                    in_background(self._obey(message.command, outbox))
            complaint = "it closed the stream"
        except grpc.aio.AioRpcError as error:
            complaint = error.details() or error.code().name
        finally:
            stream.cancel()
            heart.cancel()
            # gRPC's task that reads the outbox would otherwise wait on it for ever.
            outbox.put_nowait(None)
        if complaint not in self._complaints:
            self._complaints.append(complaint)
            _log.warning("cannot join the controller: %s", complaint)
        raise errors.UnavailableError(complaint)

    async def _obey(self, command: pb.Command, outbox: _Outbox) -> None:
        result, kind = pb.CommandResult(sequence=command.sequence), command.WhichOneof("command")
        logs.note_sandbox_of(kind and getattr(command, kind))
        with telemetry.collecting() as spans:
            try:
                with (
                    telemetry.span(f"{kind}_sandbox", command.trace_context),
                    explaining_failures(),
                ):
                    result.MergeFrom(await self._commands.carry_out(command))
            except errors.SkerryError as error:
                result.failure.CopyFrom(
                    Failure(code=error.code.name, reason=error.reason, message=str(error))
                )
        result.trace.CopyFrom(spans)
        outbox.put_nowait(pb.JoinRequest(result=result))


async def _beat(outbox: _Outbox) -> None:
    while True:
        outbox.put_nowait(pb.JoinRequest(heartbeat=pb.Heartbeat(time=time.monotonic())))
        await asyncio.sleep(HEARTBEAT_SECONDS)


async def _drain(outbox: _Outbox) -> AsyncIterator[pb.JoinRequest]:
    while (request := await outbox.get()) is not None:
        yield request
