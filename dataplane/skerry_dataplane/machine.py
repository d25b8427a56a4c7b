"""One VMM process: its start, its end, and connections to the agent inside it."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from skerry.errors import FailedPreconditionError, UnavailableError
from skerry_common import linux
from skerry_common.calling import MOVED
from skerry_dataplane.activity import Activity
from skerry_dataplane.cgroup import Cgroup
from skerry_dataplane.console import Console
from skerry_dataplane.jail import Jail
from skerry_dataplane.vmm.driver import Driver, GuestPanicError, Shape, VmmError
from skerry_guest.protocol import Connection

# The process is in its cgroup before it becomes the VMM, so no crash here can leave one outside.
_JOIN_THEN_EXEC = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
# A guest that is still booting answers nothing, and TCP would back off for longer each time.
_CONNECT_SECONDS = 2
_MAX_AGENT_HEADER_BYTES = 64 << 10
_SHUT_DOWN = "the guest shut down or rebooted"


class Machine:
    def __init__(self, driver: Driver, jail: Jail, cgroup: Cgroup, shape: Shape) -> None:
        self.driver = driver
        self.jail = jail
        self.cgroup = cgroup
        self.shape = shape
        # A guest that halts leaves its VMM running, and says so only on its console.
        self.console = Console(jail.folder / "console", self._on_halt)
        # Resolves to why the VMM ended.
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.activity = Activity(jail)
        # Clear while the guest is frozen or paused, when its silence means nothing.
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.freezes = 0
        # It is warm, and no claim of it has succeeded.
        self.is_slot = False
        # Connected ahead of the next call.
        self.spare_socket: socket.socket | None = None
        self.pid = 0
        self._pidfd: int | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._killed_because = ""
        self._connections: set[Connection] = set()
        self._on_end: set[Callable[[], object]] = set()

    @property
    def id(self) -> str:
        return self.jail.machine_id

    async def start(self, snapshot: Path | None) -> None:
        self._child = await asyncio.to_thread(self._spawn, snapshot)
        self.watch(self._child.pid)
        async with self.operation("start"):
            await self.driver.wait_until_started(self.jail)

    def watch(self, pid: int) -> None:
        self.pid, self._pidfd = pid, os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._pidfd, self._on_exit, self._pidfd)

    async def freeze(self) -> None:
        self.thawed.clear()
        self.freezes += 1
        await self.driver.pause(self.jail)

    async def thaw(self) -> None:
        await self.driver.resume(self.jail)
        self.thawed.set()

    async def kill(self, cause: str = "") -> None:
        if self._pidfd is not None:
            self.end(cause)
            await asyncio.shield(self.ended)
        self.console.close()
        if self.spare_socket:
            self.spare_socket.close()

    @asynccontextmanager
    async def operation(self, verb: str, seconds: float = 100) -> AsyncIterator[None]:
        """Bounds a step, and stops it with the true cause if the VMM ends meanwhile."""
        try:
            async with asyncio.timeout(0 if self.ended.done() else seconds) as timeout:

                def give_up() -> None:
                    if not timeout.expired():
                        timeout.reschedule(0)

                self._on_end.add(give_up)
                try:
                    yield
                finally:
                    self._on_end.discard(give_up)
        except (OSError, FailedPreconditionError) as error:
            # A dying VMM's sockets break just before its exit is seen.
            await asyncio.wait([self.ended], timeout=1)
            if self.ended.done():
                cause = self.ended.result()
            elif isinstance(error, TimeoutError):
                cause = f"it did not answer in {seconds:.0f} s"
            else:
                raise
            kind = GuestPanicError if self.ended.done() and self.console.panic() else VmmError
            raise kind(f"the {self.driver.name} VM failed to {verb}: {cause}") from None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        """Raises `OSError` where another try may work."""
        self.check_alive()
        sock, self.spare_socket = self.spare_socket, None
        async with asyncio.timeout(_CONNECT_SECONDS):
            sock = sock or await self.driver.connect(self.jail)
        reader, writer = await asyncio.open_connection(sock=sock, limit=256 << 10)
        connection = Connection(reader, writer, _MAX_AGENT_HEADER_BYTES)
        self._connections.add(connection)
        try:
            self.check_alive()
            yield connection
        finally:
            self._connections.discard(connection)
            connection.abort()

    def cut_connections(self) -> None:
        """For when the guest's ends are gone, which neither TCP nor Firecracker's vsock reports."""
        for connection in self._connections:
            connection.abort()

    def check_alive(self) -> None:
        if self.ended.done() and self.ended.result() == MOVED:
            raise UnavailableError(f"sandbox {self.id} is moving to another node", "SANDBOX_MOVING")
        if self.ended.done():
            raise FailedPreconditionError(
                f"sandbox {self.id} is no longer running: {self.ended.result()}",
                "SANDBOX_NOT_RUNNING",
            )

    def end(self, cause: str) -> None:
        if self._pidfd is not None and not self._killed_because:
            self._killed_because = cause or "it was deleted"
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _spawn(self, snapshot: Path | None) -> subprocess.Popen[bytes]:
        # One CPU beyond the guest's is for the VMM's device threads.
        self.cgroup.create(self.shape.vcpus + 1, self._memory_limit_mib())
        with linux.in_namespace(self.jail.namespace), ExitStack() as held:
            launch = self.driver.prepare(self.jail, self.shape, snapshot, held)
            return subprocess.Popen(
                ["sh", "-c", _JOIN_THEN_EXEC, "sh", *self.cgroup.entrances, "--", *launch.argv],
                stdin=subprocess.DEVNULL,
                stdout=self.console.descriptor,
                stderr=self.console.descriptor,
                pass_fds=launch.inherited,
                cwd=self.jail.root,
                env={"PATH": os.environ["PATH"]},
                start_new_session=True,
            )

    def _memory_limit_mib(self) -> int:
        # Page tables and KVM's own structures grow with the guest.
        return self.shape.memory_mib * 33 // 32 + self.driver.overhead_mib

    def _on_halt(self) -> None:
        self.end(self._panic() or _SHUT_DOWN)

    def _on_exit(self, pidfd: int) -> None:
        asyncio.get_running_loop().remove_reader(pidfd)
        os.close(pidfd)
        self._pidfd = None
        self.ended.set_result(self._cause(self._child.wait() if self._child else None))
        self.thawed.set()
        self.cut_connections()
        for callback in list(self._on_end):
            callback()

    def _cause(self, status: int | None) -> str:
        """An adopted VMM is not this process's child, so its status is unknown."""
        if self._killed_because:
            return self._killed_because
        if panic := self._panic():
            return panic
        if self.cgroup.ran_out_of_memory():
            return "its VMM ran out of memory on the node"
        if status is None:
            return "its VMM ended"
        if status < 0:
            return f"its VMM was killed by signal {-status}"
        if status == 0:
            return _SHUT_DOWN
        return f"its VMM exited with status {status} ({self.console.last_line()})"

    def _panic(self) -> str | None:
        if not (panic := self.console.panic()):
            return None
        # The agent is process 1, and a kernel does not outlive that.
        prelude = "its agent was killed, so " if "Attempted to kill init" in panic else ""
        return f"{prelude}the guest's kernel panicked ({panic})"
