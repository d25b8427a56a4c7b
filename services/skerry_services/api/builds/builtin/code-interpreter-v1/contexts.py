"""A context: one Jupyter kernel, which runs one piece of code at a time."""

import asyncio
import json
import os
import queue
import shlex
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from outputs import Output, to_error, to_output

START_SECONDS = 600
_ALIASES = {"": "python", "js": "javascript", "ts": "typescript"}
_KERNELS = {"typescript": "javascript"}
_FORMATS = f"__import__('runpy').run_path({str(Path(__file__).with_name('formats.py'))!r}); None"
_WARM_UP = """
def _():
    import io, matplotlib.pyplot, pandas
    pandas.DataFrame({"a": [1]}).plot().figure.savefig(io.BytesIO())
    get_ipython().display_formatter.format(matplotlib.pyplot.gcf())
    get_ipython().display_formatter.format(pandas.DataFrame({"a": [1]}))
    matplotlib.pyplot.close("all")
_(); del _
"""
# Or every sandbox from the template would draw the same numbers.
_RESEED = "__import__('random').seed(); __import__('numpy').random.seed()"
# Deno says that it is idle while output is still in its queue, so a mark is sent through that.
_END_OF_OUTPUT = "end_of_output"
_MARK_THE_END = f"await Deno.jupyter.broadcast({json.dumps(_END_OF_OUTPUT)}, {{}})"
# By kernel: the code that sets a variable, and that which removes one.
_VARIABLES: dict[str, tuple[Callable[[str, str], str], Callable[[str], str]]] = {
    "python": (
        lambda name, value: f"__import__('os').environ[{name!r}] = {value!r}",
        lambda name: f"__import__('os').environ.pop({name!r}, None)",
    ),
    "bash": (
        lambda name, value: f"export {shlex.quote(f'{name}={value}')}",
        lambda name: f"unset {shlex.quote(name)}",
    ),
    "javascript": (
        lambda name, value: f"Deno.env.set({json.dumps(name)}, {json.dumps(value)});",
        lambda name: f"Deno.env.delete({json.dumps(name)});",
    ),
}


class ContextError(Exception):
    pass


def language_named(text: str) -> str:
    language = _ALIASES.get(text.strip().lower(), text.strip().lower())
    known = sorted({*KernelSpecManager().find_kernel_specs(), *_KERNELS} - {"python3"})
    if language not in known:
        raise ContextError(
            f"Skerry does not support the language {text[:80]!r} in this template; use "
            f"{', '.join(known)}"
        )
    return language


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self._language = language
        self._kernel = _KERNELS.get(language, language)
        self._cwd = cwd
        self._manager: Any = None
        self._client: Any = None
        self._turn = asyncio.Lock()
        self._env: dict[str, str] = {}
        self._before_next_run = ""
        self._is_closed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self._language, "cwd": self._cwd}

    async def warm_up(self) -> None:
        await self._run_silently(_WARM_UP)
        self._before_next_run = _RESEED

    async def restart(self) -> None:
        """Code that is running is ended, and does not hold this up."""
        await self._stop()
        async with self._turn:
            if self._manager is None:
                await self._start()

    async def close(self) -> None:
        self._is_closed = True
        await self._stop()

    async def run(self, code: str, env: dict[str, str]) -> AsyncGenerator[Output, None]:
        """`env` is in force until the next call, which gives its own."""
        async with self._turn:
            try:
                if self._manager is None:
                    await self._start()
                await self._run_silently(self._before_next_run + self._changing_env_to(env))
                self._env, self._before_next_run = env, ""
                async with aclosing(self._messages(code, silent=False)) as messages:
                    async for message in messages:
                        if output := to_output(message):
                            yield output
            except ContextError as error:
                yield to_error("ContextError", str(error))

    async def _start(self) -> None:
        if self._is_closed:
            raise ContextError("the context was removed")
        manager = AsyncKernelManager(kernel_name=self._kernel)
        try:
            Path(self._cwd).mkdir(parents=True, exist_ok=True)
            await manager.start_kernel(cwd=self._cwd)
            self._manager, self._client, self._env = manager, manager.client(), {}
            # A heartbeat would keep an idle sandbox's CPU awake.
            self._client.start_channels(hb=False, stdin=False)
            await self._client.wait_for_ready(START_SECONDS)
            await self._run_silently(_FORMATS * (self._kernel == "python"))
        except (OSError, RuntimeError, ValueError) as error:
            await self._stop()
            raise ContextError(f"the {self._language} kernel did not start: {error}") from None

    async def _stop(self) -> None:
        manager, self._manager = self._manager, None
        if manager:
            self._client.stop_channels()
            await manager.shutdown_kernel(now=True)

    def _changing_env_to(self, env: dict[str, str]) -> str:
        if env == self._env:
            return ""
        if self._kernel not in _VARIABLES:
            raise ContextError(f"Skerry cannot set variables in a {self._language} kernel")
        put, remove = _VARIABLES[self._kernel]
        before, after = os.environ | self._env, os.environ | env
        lines = [remove(name) for name in before.keys() - after.keys()]
        lines += [put(name, value) for name, value in after.items() if before.get(name) != value]
        return "".join(f"\n{line}" for line in lines)

    async def _run_silently(self, code: str) -> None:
        if code:
            async with aclosing(self._messages(code.strip(), silent=True)) as messages:
                errors = [each["content"] async for each in messages if each["msg_type"] == "error"]
            if errors:
                raise ContextError(f"{errors[0]['ename']}: {errors[0]['evalue']}")

    async def _messages(self, code: str, *, silent: bool) -> AsyncGenerator[Any, None]:
        manager, client = self._manager, self._client
        if manager is None:
            raise ContextError("the context was restarted or removed")
        execute = partial(client.execute, allow_stdin=False, stop_on_error=False)
        id, marking = execute(code, silent=silent, store_history=not silent), ""
        is_done = False
        try:
            while not is_done:
                if manager is not self._manager:
                    raise ContextError("the context was restarted or removed")
                receiving = asyncio.create_task(client.get_iopub_msg(timeout=1))
                try:
                    await asyncio.wait([receiving])
                finally:
                    receiving.cancel()
                # Closing a kernel's channels cancels whatever waits on them.
                if manager is not self._manager or receiving.cancelled():
                    continue
                try:
                    message = receiving.result()
                except queue.Empty:
                    if await manager.is_alive():
                        continue
                    await self._stop()
                    raise ContextError(
                        "the kernel died, and its state is lost; it may have run out of memory"
                    ) from None
                parent, kind = message["parent_header"].get("msg_id"), message["msg_type"]
                if parent == id:
                    is_done = message["content"].get("execution_state") == "idle"
                    if is_done and self._kernel == "javascript" and not silent:
                        is_done, marking = False, execute(_MARK_THE_END, silent=True)
                    yield message
                elif marking and parent == marking:
                    # What was still in the queue is said to be of the newest request.
                    is_done = kind in (_END_OF_OUTPUT, "error")
                    if not is_done and kind != "execute_input":
                        yield message
            while await client.shell_channel.msg_ready():
                await client.get_shell_msg()
        finally:
            # The caller has given up, and the next would have to wait for this code.
            if not is_done and manager is self._manager:
                await manager.interrupt_kernel()
