"""The blocking client and sandbox: the async ones' arguments, documentation and logic."""

import builtins
from pathlib import Path
from typing import Self

from skerry._deriving import blocking, wrapped
from skerry._transport import BlockingTransport
from skerry.audit import Audit
from skerry.checkpoints import Checkpoints
from skerry.client import AsyncClient
from skerry.cluster import Cluster
from skerry.events import Events
from skerry.files import Files
from skerry.keys import Keys
from skerry.nodes import Nodes
from skerry.organisations import Organisations
from skerry.ports import Ports
from skerry.process import Process
from skerry.processes import Processes
from skerry.projects import Projects
from skerry.sandbox import AsyncSandbox, SandboxInfo
from skerry.secrets import Secrets
from skerry.templates import Templates
from skerry.volumes import Volumes


def _sandboxes(found: builtins.list[AsyncSandbox]) -> builtins.list["Sandbox"]:
    return [Sandbox(each) for each in found]


class Sandbox:
    """As a context manager, it deletes itself at the end of the block."""

    def __init__(self, inner: AsyncSandbox) -> None:
        self.id = inner.id
        self.processes = Processes(inner.processes)
        self.files = Files(inner.files)
        self.ports = Ports(inner.ports)
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    run = blocking(AsyncSandbox.run)
    start = wrapped(AsyncSandbox.start, Process)
    pause = blocking(AsyncSandbox.pause)
    suspend = blocking(AsyncSandbox.suspend)
    resume = blocking(AsyncSandbox.resume)
    reboot = blocking(AsyncSandbox.reboot)
    checkpoint = blocking(AsyncSandbox.checkpoint)
    rollback = blocking(AsyncSandbox.rollback)
    set_idle = blocking(AsyncSandbox.set_idle)
    set_schedule = blocking(AsyncSandbox.set_schedule)
    fork = wrapped(AsyncSandbox.fork, _sandboxes)
    set_policy = blocking(AsyncSandbox.set_policy)
    set_secrets = blocking(AsyncSandbox.set_secrets)
    attach_secrets = blocking(AsyncSandbox.attach_secrets)
    detach_secrets = blocking(AsyncSandbox.detach_secrets)
    refresh = blocking(AsyncSandbox.refresh)
    delete = blocking(AsyncSandbox.delete)

    @property
    def info(self) -> SandboxInfo:
        return self._inner.info

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


class _NeverSuspendingClient(AsyncClient):
    _transport_type = BlockingTransport


class Client:
    """With no arguments it uses `SKERRY_URL` and `SKERRY_API_KEY`, or this machine's own stack.

    Threads may share one.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        ca_file: str | Path | None = None,
    ) -> None:
        self._inner = _NeverSuspendingClient(url, api_key, ca_file=ca_file)
        self.checkpoints = Checkpoints(self._inner.checkpoints)
        self.templates = Templates(self._inner.templates)
        self.volumes = Volumes(self._inner.volumes)
        self.nodes = Nodes(self._inner.nodes)
        self.cluster = Cluster(self._inner.cluster)
        self.events = Events(self._inner.events)
        self.secrets = Secrets(self._inner.secrets)
        self.audit = Audit(self._inner.audit)
        self.organisations = Organisations(self._inner.organisations)
        self.projects = Projects(self._inner.projects)
        self.keys = Keys(self._inner.keys)

    create = wrapped(AsyncClient.create, Sandbox)
    get = wrapped(AsyncClient.get, Sandbox)
    list = wrapped(AsyncClient.list, _sandboxes)
    trace = blocking(AsyncClient.trace)
    close = blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
