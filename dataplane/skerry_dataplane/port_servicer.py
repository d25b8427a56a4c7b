"""The public PortService. `skerry_guest.agent.ports` describes the frames."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress

import grpc

from skerry import errors
from skerry.ports import MAX_PORT
from skerry.v1 import port_pb2 as pb
from skerry.v1 import port_pb2_grpc
from skerry_common import validation
from skerry_common.calling import ACCEPTED
from skerry_common.interceptor import Context
from skerry_dataplane.calls import REFUSALS, explaining, opened
from skerry_dataplane.machine import Machine
from skerry_dataplane.machines import Machines
from skerry_dataplane.processes import next_frame
from skerry_guest.protocol import Connection, Frame

MAX_CONNECTIONS = 256
# The agent holds one frame for each connection whose server is not reading.
_FRAME_BYTES = 128 << 10
REFUSALS.update(PORT_CLOSED=errors.FailedPreconditionError, CONNECTION_RESET=errors.AbortedError)


def register(machines: Machines, server: grpc.aio.Server) -> None:
    port_pb2_grpc.add_PortServiceServicer_to_server(PortServicer(machines), server)


class PortServicer(port_pb2_grpc.PortServiceServicer):
    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._open: Counter[str] = Counter()

    async def ConnectPort(
        self, request_iterator: AsyncIterator[pb.ConnectPortRequest], context: Context
    ) -> AsyncIterator[pb.ConnectPortResponse]:
        requests = aiter(request_iterator)
        first = await anext(requests, pb.ConnectPortRequest())
        validation.check_range("port", first.port, 1, MAX_PORT)
        machine = self._machines.get(first.sandbox)
        header = {"call": "connect", "port": first.port, "skip_loopback": first.skip_loopback}
        opening = opened(machine, Frame(header))
        with machine.activity.in_use(), self._counted(machine.id), explaining(machine):
            async with opening as (connection, _):
                await context.send_initial_metadata([ACCEPTED])
                sending = asyncio.create_task(_send(first, requests, connection))
                try:
                    yield pb.ConnectPortResponse(connected=True)
                    while response := await _receive(machine, connection):
                        yield response
                finally:
                    sending.cancel()

    @contextmanager
    def _counted(self, id: str) -> Iterator[None]:
        if self._open[id] >= MAX_CONNECTIONS:
            raise errors.ResourceExhaustedError(
                f"sandbox {id} already has {MAX_CONNECTIONS} connections to its ports; close some",
                "TOO_MANY_CONNECTIONS",
            )
        self._open[id] += 1
        try:
            yield
        finally:
            self._open[id] -= 1
            if not self._open[id]:
                del self._open[id]


async def _send(
    first: pb.ConnectPortRequest, rest: AsyncIterator[pb.ConnectPortRequest], agent: Connection
) -> None:
    request: pb.ConnectPortRequest | None = first
    try:
        # If the agent's connection breaks, the side that reads from it says so.
        with suppress(OSError):
            while request is not None:
                data = request.data
                for start in range(0, len(data), _FRAME_BYTES):
                    await agent.send({}, data[start : start + _FRAME_BYTES])
                request = await anext(rest, None)
            await agent.send({"end": True})
    except Exception:
        # A request could not be read. What follows it must not reach the server as if it had.
        agent.abort()


async def _receive(machine: Machine, agent: Connection) -> pb.ConnectPortResponse | None:
    try:
        frame = await next_frame(agent)
    except OSError:
        machine.check_alive()
        raise errors.AbortedError(
            f"the connection into sandbox {machine.id} was cut, as by a checkpoint or a pause; "
            "connect again",
            "CONNECTION_RESET",
        ) from None
    if frame.payload:
        return pb.ConnectPortResponse(data=frame.payload)
    return pb.ConnectPortResponse(ended=True) if frame.header.get("end") else None
