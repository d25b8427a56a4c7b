"""Serves the tools on standard input and output, and clears up after them."""

import asyncio
import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from skerry.client import AsyncClient
from skerry.errors import SkerryError, printable, quoted
from skerry.mcp.session import Session
from skerry.mcp.tools import Json, Tools

Tool = Callable[..., Coroutine[Any, Any, Json]]

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_INSTRUCTIONS = (
    "These tools act in a Linux virtual machine of your own. Take a checkpoint before a risky "
    "step, and fork to try several things at once. Its network policy is fixed, and `status` "
    "shows it. All of it is deleted when this session ends."
)
_READ_ONLY = ("read_file", "list_files", "status")
# The others make or change something of the session's, and must get to record it.
_INTERRUPTIBLE = ("run_command", "write_file", *_READ_ONLY)


class Server(MCPServer[None]):
    def __init__(self, session: Session) -> None:
        super().__init__(
            "skerry", instructions=_INSTRUCTIONS, version=version("skerry"), log_level="WARNING"
        )
        self._parameters: dict[str, list[str]] = {}
        self._calls: set[asyncio.Task[Json]] = set()
        for name, tool in inspect.getmembers(Tools(session), inspect.iscoroutinefunction):
            self._parameters[name] = list(inspect.signature(tool).parameters)
            self.add_tool(
                self._in_own_task(tool),
                description=inspect.getdoc(tool),
                annotations=ToolAnnotations(read_only_hint=name in _READ_ONLY),
            )

    async def call_tool(self, name: str, arguments: Json, *rest: Any, **options: Any) -> Any:
        """The library would drop an unknown argument, and the agent would think it obeyed."""
        known = self._parameters.get(name, list(arguments))
        for argument in arguments.keys() - known:
            takes = ", ".join(known) or "none"
            raise ToolError(f"{name} has no argument {quoted(argument)}; it takes {takes}")
        return await super().call_tool(name, arguments, *rest, **options)

    def _in_own_task(self, tool: Tool) -> Tool:
        """The library cancels a call again at each await, so it could never kill its command."""

        @functools.wraps(tool)
        async def call(**arguments: Any) -> Json:
            task = asyncio.create_task(tool(**arguments))
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
            try:
                return await asyncio.shield(task)
            except SkerryError as error:
                raise ToolError(printable(str(error), 2000)) from None
            finally:
                if tool.__name__ in _INTERRUPTIBLE:
                    task.cancel()

        return call


async def serve(sandbox_id: str, max_sandboxes: int, max_checkpoints: int) -> None:
    """Takes the sandbox over, until the client leaves or a signal comes."""
    loop = asyncio.get_running_loop()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in ENDING_SIGNALS:
        loop.add_signal_handler(number, signals.put_nowait, number)
    async with AsyncClient() as client:
        session = Session(client, await client.get(sandbox_id), max_sandboxes, max_checkpoints)
        serving = asyncio.create_task(Server(session).run_stdio_async())
        signalled = asyncio.create_task(signals.get())
        await asyncio.wait((serving, signalled), return_when=asyncio.FIRST_COMPLETED)
        try:
            await session.close()
        except SkerryError as error:
            left = " ".join([*session.sandboxes, *session.checkpoints])
            print(f"skerry: {printable(str(error))}; not deleted: {left}", file=sys.stderr)
            _leave(1)
    if not serving.done():
        _leave(128 + signalled.result())
    serving.result()


def _leave(status: int) -> None:
    """A thread is reading standard input, and an orderly exit would wait for that to end."""
    sys.stderr.flush()
    os._exit(status)
