"""The public ProcessService. The API relays it here, with the sandbox's name resolved to its id."""

import math
import re
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import grpc
from google.protobuf.duration_pb2 import Duration

from skerry import limits
from skerry.errors import InvalidArgumentError, quoted
from skerry.v1 import process_pb2 as pb
from skerry.v1 import process_pb2_grpc
from skerry_common import ids, validation
from skerry_common.interceptor import Context, ends_with_caller
from skerry_dataplane import processes
from skerry_dataplane.joining import joined
from skerry_dataplane.machine import Machine
from skerry_dataplane.machines import Machines
from skerry_guest.protocol import Header

_MAX_OFFSET = 2**61
# The last process's sequence number, and how many have been listed.
_PAGE_TOKEN = re.compile(r"([0-9]{1,19})-([0-9]{1,9})")


def register(machines: Machines, server: grpc.aio.Server) -> None:
    process_pb2_grpc.add_ProcessServiceServicer_to_server(ProcessServicer(machines), server)


class ProcessServicer(process_pb2_grpc.ProcessServiceServicer):
    def __init__(self, machines: Machines) -> None:
        self._machines = machines

    def RunProcess(
        self, request: pb.RunProcessRequest, context: Context
    ) -> AsyncIterator[pb.ProcessEvent]:
        command = to_command(request)
        machine = self._machines.get(request.sandbox)
        events = processes.run(
            machine, _new_id(request), command, request.stdin, request.keep_stdin_open
        )
        return _as_activity(machine, events)

    async def StartProcess(self, request: pb.RunProcessRequest, context: Context) -> pb.Process:
        command = to_command(request) | {"detached": True}
        machine = self._machines.get(request.sandbox)
        with machine.activity.in_use():
            return await processes.start(
                machine, _new_id(request), command, request.stdin, request.keep_stdin_open
            )

    async def GetProcess(self, request: pb.GetProcessRequest, context: Context) -> pb.Process:
        machine = self._machines.get(request.sandbox)
        with machine.activity.in_use():
            return await processes.describe(machine, _reference(request.process))

    async def ListProcesses(
        self, request: pb.ListProcessesRequest, context: Context
    ) -> pb.ListProcessesResponse:
        size = validation.page_size(request.page_size)
        if not (token := _PAGE_TOKEN.fullmatch(request.page_token or "0-0")):
            raise InvalidArgumentError(
                "page_token is not from this listing; start again", "BAD_PAGE_TOKEN"
            )
        machine, (after, listed) = self._machines.get(request.sandbox), map(int, token.groups())
        with machine.activity.in_use():
            found, after = await processes.page(machine, after, listed, size, request.show_ended)
        return pb.ListProcessesResponse(
            processes=found, next_page_token=f"{after}-{listed + len(found)}" if after else ""
        )

    @ends_with_caller
    async def WaitProcess(self, request: pb.WaitProcessRequest, context: Context) -> pb.Process:
        seconds = _seconds(request.timeout) if request.HasField("timeout") else math.inf
        machine, process = self._machines.get(request.sandbox), _reference(request.process)
        with machine.activity.in_use():
            return await processes.wait(machine, process, seconds, request.detach)

    def AttachProcess(
        self, request: pb.AttachProcessRequest, context: Context
    ) -> AsyncIterator[pb.ProcessEvent]:
        validation.check_range("offset", request.offset, 0, _MAX_OFFSET)
        machine, process = self._machines.get(request.sandbox), _reference(request.process)
        return _as_activity(
            machine, processes.attach(machine, process, request.offset, request.passive)
        )

    @ends_with_caller
    async def WriteProcessStdin(
        self, request: pb.WriteProcessStdinRequest, context: Context
    ) -> pb.WriteProcessStdinResponse:
        validation.check_size("data", len(request.data), limits.MAX_STDIN_CHUNK_BYTES)
        validation.check_range("offset", request.offset, 0, _MAX_OFFSET)
        validation.check_text("writer", request.writer, limits.MAX_REQUEST_ID_LENGTH)
        machine, process = self._machines.get(request.sandbox), _reference(request.process)
        offset = request.offset if request.HasField("offset") else None
        with machine.activity.in_use():
            return await processes.write_stdin(
                machine, process, request.data, request.writer, offset, request.close
            )

    async def SignalProcess(
        self, request: pb.SignalProcessRequest, context: Context
    ) -> pb.SignalProcessResponse:
        validation.check_range("signal", request.signal, 1, signal.SIGRTMAX)
        machine = self._machines.get(request.sandbox)
        with machine.activity.in_use():
            await processes.send_signal(machine, _reference(request.process), request.signal)
        return pb.SignalProcessResponse()

    async def ResizeProcessTerminal(
        self, request: pb.ResizeProcessTerminalRequest, context: Context
    ) -> pb.ResizeProcessTerminalResponse:
        machine, size = self._machines.get(request.sandbox), _size(request.terminal)
        with machine.activity.in_use():
            await processes.resize(machine, _reference(request.process), size)
        return pb.ResizeProcessTerminalResponse()


async def _as_activity(
    machine: Machine, events: AsyncGenerator[pb.ProcessEvent, None]
) -> AsyncIterator[pb.ProcessEvent]:
    with machine.activity.in_use():
        async with aclosing(joined(events)) as ready:
            async for event in ready:
                yield event


def to_command(request: pb.RunProcessRequest) -> Header:
    if bool(request.argv) + bool(request.shell) + request.login_shell != 1:
        raise InvalidArgumentError("give exactly one of argv and shell, or login_shell alone")
    if request.name:
        validation.check_name(request.name, processes.ID_PREFIX)
    if request.argv and not request.argv[0]:
        raise InvalidArgumentError("argv begins with an empty string; name a program")
    what, strings = ("argv", list(request.argv)) if request.argv else ("shell", [request.shell])
    validation.check_strings(what, strings, limits.MAX_COMMAND_BYTES)
    validation.check_env(request.env)
    validation.check_text("cwd", request.cwd, limits.MAX_PATH_LENGTH)
    validation.check_text("user", request.user, limits.MAX_USER_LENGTH)
    validation.check_size("stdin", len(request.stdin), limits.MAX_STDIN_CHUNK_BYTES)
    validation.check_request_id(request.request_id)
    command = {
        "argv": list(request.argv),
        "shell": request.shell,
        "env": dict(request.env),
        "cwd": request.cwd,
        "user": request.user,
        "timeout_seconds": _seconds(request.timeout),
        "name": request.name,
        "detached": request.detached,
        "login_shell": request.login_shell,
        "terminal": request.HasField("terminal") and _size(request.terminal),
    }
    # A snapshot keeps the agent that it was made with, which refuses a field that it does not know.
    return {field: value for field, value in command.items() if value}


def _new_id(request: pb.RunProcessRequest) -> str:
    prefix = processes.ID_PREFIX
    return ids.derived(prefix, request.request_id) if request.request_id else ids.new(prefix)


def _reference(process: str) -> str:
    if not validation.NAME.fullmatch(process):
        raise InvalidArgumentError(
            f"{quoted(process)} is not a process's id or name", "MALFORMED_ID"
        )
    return process


def _seconds(timeout: Duration) -> float:
    seconds = timeout.seconds + timeout.nanos / 1e9
    validation.check_range("timeout in seconds", seconds, 0, limits.MAX_TIMEOUT_SECONDS)
    return seconds


def _size(terminal: pb.Terminal) -> tuple[int, int]:
    columns, rows = terminal.columns or 80, terminal.rows or 24
    validation.check_range("columns", columns, 1, processes.MAX_TERMINAL_SIZE)
    validation.check_range("rows", rows, 1, processes.MAX_TERMINAL_SIZE)
    return columns, rows
