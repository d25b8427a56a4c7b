"""The public ProcessService. The API relays it here, with the sandbox's name resolved to its id."""

import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry import limits
from skerry.errors import InvalidArgumentError
from skerry.v1 import process_pb2 as pb
from skerry.v1 import process_pb2_grpc
from skerry_common import ids, validation
from skerry_common.interceptor import Context, ends_with_caller
from skerry_dataplane import processes
from skerry_dataplane.machine import Machine
from skerry_dataplane.machines import Machines
from skerry_guest.protocol import Header

_MAX_OFFSET = 2**61


def register(machines: Machines, server: grpc.aio.Server) -> None:
    process_pb2_grpc.add_ProcessServiceServicer_to_server(ProcessServicer(machines), server)


class ProcessServicer(process_pb2_grpc.ProcessServiceServicer):
    def __init__(self, machines: Machines) -> None:
        self._machines = machines

    def RunProcess(
        self, request: pb.RunProcessRequest, context: Context
    ) -> AsyncIterator[pb.ProcessEvent]:
        command = to_command(request)
        process = ids.derived("prc", request.request_id) if request.request_id else ids.new("prc")
        machine = self._machines.get(request.sandbox)
        events = processes.run(machine, process, command, request.stdin, request.keep_stdin_open)
        return _as_activity(machine, events)

    def AttachProcess(
        self, request: pb.AttachProcessRequest, context: Context
    ) -> AsyncIterator[pb.ProcessEvent]:
        validation.check_range("offset", request.offset, 0, _MAX_OFFSET)
        machine = self._machines.get(request.sandbox)
        events = processes.attach(machine, ids.checked(request.process), request.offset)
        return _as_activity(machine, events)

    @ends_with_caller
    async def WriteProcessStdin(
        self, request: pb.WriteProcessStdinRequest, context: Context
    ) -> pb.WriteProcessStdinResponse:
        validation.check_size("data", len(request.data), limits.MAX_STDIN_CHUNK_BYTES)
        validation.check_range("offset", request.offset, 0, _MAX_OFFSET)
        machine, process = self._machines.get(request.sandbox), ids.checked(request.process)
        offset = request.offset if request.HasField("offset") else None
        with machine.activity.in_use():
            return await processes.write_stdin(
                machine, process, request.data, offset, request.close
            )

    async def SignalProcess(self, request: pb.SignalProcessRequest, context: Context) -> Empty:
        validation.check_range("signal", request.signal, 1, signal.SIGRTMAX)
        machine = self._machines.get(request.sandbox)
        with machine.activity.in_use():
            await processes.send_signal(machine, ids.checked(request.process), request.signal)
        return Empty()


async def _as_activity(
    machine: Machine, events: AsyncGenerator[pb.ProcessEvent, None]
) -> AsyncIterator[pb.ProcessEvent]:
    with machine.activity.in_use():
        async with aclosing(events):
            async for event in events:
                yield event


def to_command(request: pb.RunProcessRequest) -> Header:
    if bool(request.argv) == bool(request.shell):
        raise InvalidArgumentError("give exactly one of argv and shell")
    if request.argv and not request.argv[0]:
        raise InvalidArgumentError("argv begins with an empty string; name a program")
    what, strings = ("argv", list(request.argv)) if request.argv else ("shell", [request.shell])
    validation.check_strings(what, strings, limits.MAX_COMMAND_BYTES)
    validation.check_env(request.env)
    validation.check_text("cwd", request.cwd, limits.MAX_PATH_LENGTH)
    validation.check_text("user", request.user, limits.MAX_USER_LENGTH)
    validation.check_size("stdin", len(request.stdin), limits.MAX_STDIN_CHUNK_BYTES)
    validation.check_request_id(request.request_id)
    timeout_seconds = request.timeout.seconds + request.timeout.nanos / 1e9
    validation.check_range("timeout in seconds", timeout_seconds, 0, limits.MAX_TIMEOUT_SECONDS)
    return {
        "argv": list(request.argv),
        "shell": request.shell,
        "env": dict(request.env),
        "cwd": request.cwd,
        "user": request.user,
        "timeout_seconds": timeout_seconds,
    }
