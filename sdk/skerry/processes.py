"""A sandbox's commands. They are started with `sandbox.start()`, and outlive their client."""

import builtins
import uuid
from collections.abc import Mapping, Sequence

from skerry._deriving import blocking, wrapped
from skerry._messages import build
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError, OutOfRangeError
from skerry.process import AsyncProcess, Process, to_duration
from skerry.results import ProcessInfo
from skerry.v1 import process_pb2 as pb


class AsyncProcesses:
    def __init__(self, transport: Transport, sandbox_id: str) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id

    async def list(self, *, show_ended: bool = False) -> builtins.list[ProcessInfo]:
        """Returns the running commands, oldest first, and if asked those that ended lately."""
        request = build(pb.ListProcessesRequest, sandbox=self._sandbox_id, show_ended=show_ended)
        found = await self._transport.pages("ListProcesses", request, "processes")
        return [ProcessInfo.from_message(each) for each in found]

    async def get(self, process: str) -> ProcessInfo:
        """Finds one by its id, or the newest with this name."""
        request = build(pb.GetProcessRequest, sandbox=self._sandbox_id, process=process)
        return ProcessInfo.from_message(await self._transport.call_repeating("GetProcess", request))

    async def attach(self, process: str, *, offset: int = 0, passive: bool = False) -> AsyncProcess:
        """Returns a command that any client started, whose output will be read from `offset`.

        A negative offset counts back from the end so far. The command waits for a reader that falls
        behind, unless that is `passive`.
        """
        found = await self.get(process)
        if offset > found.output_bytes:
            raise OutOfRangeError(
                f"offset {offset} is past the {found.output_bytes} bytes that the process has "
                "written",
                "OFFSET_OUT_OF_RANGE",
            )
        offset = max(found.output_bytes + offset, 0) if offset < 0 else offset
        return AsyncProcess(self._transport, self._sandbox_id, found.id, found.pid, offset, passive)

    async def shell(
        self,
        *,
        terminal: tuple[int, int] | None = (80, 24),
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        name: str | None = None,
        detached: bool = False,
    ) -> AsyncProcess:
        """Starts the user's login shell, in a terminal of so many columns and rows."""
        request = run_request(self._sandbox_id, [], env, cwd, user, None, terminal, name, detached)
        request.login_shell = request.keep_stdin_open = True
        return await AsyncProcess.start(self._transport, request)


class Processes:
    def __init__(self, inner: AsyncProcesses) -> None:
        self._inner = inner

    list = blocking(AsyncProcesses.list)
    get = blocking(AsyncProcesses.get)
    attach = wrapped(AsyncProcesses.attach, Process)
    shell = wrapped(AsyncProcesses.shell, Process)


def run_request(
    sandbox_id: str,
    command: str | Sequence[str],
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout: float | None,
    terminal: tuple[int, int] | None = None,
    name: str | None = None,
    detached: bool = False,
) -> pb.RunProcessRequest:
    if timeout == 0:
        raise InvalidArgumentError("timeout cannot be 0; give more, or none for no limit")
    if terminal is not None and not (isinstance(terminal, Sequence) and len(terminal) == 2):
        raise InvalidArgumentError("terminal is not a size; give columns and rows, as in (80, 24)")
    return build(
        pb.RunProcessRequest,
        sandbox=sandbox_id,
        **{"shell" if isinstance(command, str) else "argv": command},
        env=env and dict(env),
        cwd=cwd,
        user=user,
        timeout=to_duration(timeout),
        terminal=terminal and build(pb.Terminal, columns=terminal[0], rows=terminal[1]),
        name=name,
        detached=detached,
        request_id=str(uuid.uuid4()),
    )
