"""The blocking API, derived from the async one: same arguments, same documentation, same logic."""

import builtins
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from skerry._transport import BlockingTransport, drive
from skerry.audit import AsyncAudit
from skerry.checkpoints import AsyncCheckpoints
from skerry.client import AsyncClient
from skerry.process import AsyncProcess, Exit
from skerry.sandbox import AsyncSandbox, SandboxInfo
from skerry.secrets import AsyncSecrets

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


def _wrapped(
    method: Callable[Concatenate[Any, P], Awaitable[T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Any, P], U]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> U:
        return wrap(drive(method(self._inner, *args, **kwargs)))

    return call


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    return _wrapped(method, lambda result: result)


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._inner, *args, **kwargs)
        try:
            while (item := drive(anext(items, None))) is not None:
                yield item
        finally:
            drive(items.aclose())

    return call


class Process:
    """A command that runs in a sandbox. One thread may write to it while another reads."""

    def __init__(self, inner: AsyncProcess) -> None:
        self.id = inner.id
        self.pid = inner.pid
        self._inner = inner

    output = _iterating(AsyncProcess.output)
    write = _blocking(AsyncProcess.write)
    close_stdin = _blocking(AsyncProcess.close_stdin)
    signal = _blocking(AsyncProcess.signal)
    communicate = _blocking(AsyncProcess.communicate)

    @property
    def exit(self) -> Exit | None:
        """Set once the output has been read to its end."""
        return self._inner.exit


def _sandboxes(found: builtins.list[AsyncSandbox]) -> builtins.list["Sandbox"]:
    return [Sandbox(each) for each in found]


class Sandbox:
    """As a context manager, it deletes itself at the end of the block."""

    def __init__(self, inner: AsyncSandbox) -> None:
        self.id = inner.id
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    run = _blocking(AsyncSandbox.run)
    start = _wrapped(AsyncSandbox.start, Process)
    pause = _blocking(AsyncSandbox.pause)
    suspend = _blocking(AsyncSandbox.suspend)
    resume = _blocking(AsyncSandbox.resume)
    reboot = _blocking(AsyncSandbox.reboot)
    checkpoint = _blocking(AsyncSandbox.checkpoint)
    rollback = _blocking(AsyncSandbox.rollback)
    set_idle = _blocking(AsyncSandbox.set_idle)
    set_schedule = _blocking(AsyncSandbox.set_schedule)
    fork = _wrapped(AsyncSandbox.fork, _sandboxes)
    set_policy = _blocking(AsyncSandbox.set_policy)
    set_secrets = _blocking(AsyncSandbox.set_secrets)
    attach_secrets = _blocking(AsyncSandbox.attach_secrets)
    detach_secrets = _blocking(AsyncSandbox.detach_secrets)
    refresh = _blocking(AsyncSandbox.refresh)
    delete = _blocking(AsyncSandbox.delete)

    @property
    def info(self) -> SandboxInfo:
        return self._inner.info

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


class Secrets:
    def __init__(self, inner: AsyncSecrets) -> None:
        self._inner = inner

    set = _blocking(AsyncSecrets.set)
    list = _blocking(AsyncSecrets.list)
    delete = _blocking(AsyncSecrets.delete)


class Audit:
    def __init__(self, inner: AsyncAudit) -> None:
        self._inner = inner

    list = _blocking(AsyncAudit.list)
    follow = _iterating(AsyncAudit.follow)


class Checkpoints:
    def __init__(self, inner: AsyncCheckpoints) -> None:
        self._inner = inner

    get = _blocking(AsyncCheckpoints.get)
    list = _blocking(AsyncCheckpoints.list)
    delete = _blocking(AsyncCheckpoints.delete)


class _NeverSuspendingClient(AsyncClient):
    _transport_type = BlockingTransport


class Client:
    """With no arguments it uses `SKERRY_URL` and `SKERRY_API_KEY`, or this machine's own stack.

    Threads may share one.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._inner = _NeverSuspendingClient(url, api_key)
        self.checkpoints = Checkpoints(self._inner.checkpoints)
        self.secrets = Secrets(self._inner.secrets)
        self.audit = Audit(self._inner.audit)

    create = _wrapped(AsyncClient.create, Sandbox)
    get = _wrapped(AsyncClient.get, Sandbox)
    list = _wrapped(AsyncClient.list, _sandboxes)
    trace = _blocking(AsyncClient.trace)
    nodes = _blocking(AsyncClient.nodes)
    close = _blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
