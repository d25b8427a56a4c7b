"""Runs a stack's processes from start to stop, and leaves nothing of it in the kernel after."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpc_health.v1 import health_pb2, health_pb2_grpc
from tenacity import retry, retry_if_exception_type, retry_if_result

from skerry.errors import SkerryError, UnavailableError
from skerry_common import files
from skerry_common.calling import POLLING, START_SECONDS, call, dial
from skerry_common.installation import Installation
from skerry_common.settings import Settings
from skerry_common.tasks import all_settled, in_background
from skerry_stack import (
    access,
    authority,
    identities,
    leaving,
    postgres,
    prerequisites,
    provisions,
    topology,
)
from skerry_stack.child import Child
from skerry_stack.confine import Confinement
from skerry_stack.handouts import Handouts
from skerry_stack.lock import exclusively
from skerry_stack.status import ServiceStatus, Status
from skerry_stack.sweep import sweep
from skerry_stack.topology import Role
from skerry_store.database import connect, open_database

# Any other signal that stops the stack suspends its sandboxes first.
STOP_AT_ONCE = signal.SIGQUIT

_JOIN_SECONDS = 30
_CONTROL_START_SECONDS = 60


@dataclass(frozen=True)
class Plan:
    # Absent when the machine runs the control side alone.
    installation: Installation | None
    # Whether it is a node of another stack, and so has no control side.
    is_joined: bool


class Supervisor:
    def __init__(self, settings: Settings, plan: Plan) -> None:
        self._settings = settings
        self._layout = settings.layout
        self._plan = plan
        self._uid_base = identities.uid_base(self._layout)
        self._database_url = settings.database_url or postgres.url(self._layout)
        has_control = not plan.is_joined
        self._roles = [
            *([topology.POSTGRES] if has_control and not settings.database_url else []),
            *(topology.CONTROL if has_control else ()),
            *(topology.NODE if plan.installation else ()),
        ]
        self._handouts = Handouts(settings, self._roles)
        self._children = {role.name: self._child(role) for role in self._roles}
        self._status = Status(
            url=access.client_url(settings, settings.api_listen) if has_control else "",
            http_url=access.client_url(settings, settings.http_address) if has_control else "",
            e2b_url=access.client_url(settings, settings.e2b_address) if has_control else "",
            e2b_domain=settings.e2b_ports_domain if has_control else "",
            vmm=plan.installation.vmm if plan.installation else "",
            services=[child.status for child in self._children.values()],
        )

    async def run(self, on_ready: Callable[[], None]) -> None:
        with exclusively(self._layout) as lock:
            life, loop = asyncio.create_task(self._live(lock, on_ready)), asyncio.get_running_loop()

            async def suspend_and_stop() -> None:
                try:
                    if self._status.state == "running":
                        await leaving.suspend_all(self._layout)
                except SkerryError as error:
                    print(f"skerry: stopping all the same: {error}", file=sys.stderr, flush=True)
                finally:
                    life.cancel()

            loop.add_signal_handler(STOP_AT_ONCE, life.cancel)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                # nohup has asked for one of them to be ignored.
                if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
                    loop.add_signal_handler(number, lambda: in_background(suspend_and_stop()))
            await asyncio.wait([life])
            await self._stop()
            # Only a request to stop ends sandboxes. After an error, the next `up` adopts them.
            if life.cancelled() or not leaving.running_sandboxes(self._layout):
                sweep(self._layout)
            if not life.cancelled():
                life.result()

    async def _live(self, lock: int, on_ready: Callable[[], None]) -> None:
        self._prepare_folders()
        self._handouts.write(self._uid_base)
        if topology.POSTGRES in self._roles:
            postgres.initialise(self._layout, self._confinement(topology.POSTGRES))
        if self._settings.database_url and self._status.url:
            await (await connect(self._database_url, patience_seconds=3)).close()
        # They all start at once, and each waits for the ones that it needs.
        starts = [child.start(lock) for child in self._children.values()]
        try:
            async with asyncio.TaskGroup() as group:
                for start in (*starts, self._register_key(), self._watch_join()):
                    group.create_task(start)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        self._status.state = "running"
        self._publish()
        on_ready()
        await asyncio.gather(
            self._trim_logs(),
            self._handouts.keep_current(self._uid_base),
            *(child.keep_running(lock) for child in self._children.values()),
        )

    async def _stop(self) -> None:
        self._status.state = "stopping"
        self._publish()
        # Those who give orders go first, so that nothing new begins while the rest stop.
        for names in (("e2b", "api", "vm", "template"), ("controller",), tuple(self._children)):
            await all_settled(*(self._children[n].stop() for n in names if n in self._children))

    def _prepare_folders(self) -> None:
        layout = self._layout
        files.make_folder(layout.logs, 0o700)
        provisions.make_folders(self._settings, self._roles, self._uid_base)
        if self._plan.installation:
            self._plan.installation.write(layout)
        self._publish()

    async def _register_key(self) -> None:
        if self._status.url:
            async with open_database(self._database_url) as database:
                await access.register(database, self._settings, self._status.url)

    async def _watch_join(self) -> None:
        """A node that is ready but for its control side would otherwise wait without a word."""

        async def expect(caller: str, callee: str) -> None:
            try:
                await asyncio.wait_for(self._serving(caller), _JOIN_SECONDS)
            except TimeoutError:
                raise UnavailableError(
                    f"{callee} did not take this node; check that it runs "
                    f"({self._children[caller].last_line()})"
                ) from None

        if token := authority.current(self._settings):
            while not self._layout.socket("gateway").exists():
                await asyncio.sleep(0.1)
            await expect("gateway", f"the credential service at {', '.join(token.credential)}")
            await self._serving("template")
            await expect("vm", f"the controller at {', '.join(token.controller)}")

    async def _trim_logs(self) -> None:
        while True:
            for child in self._children.values():
                child.trim_log()
            await asyncio.sleep(60)

    def _child(self, role: Role) -> Child:
        confinement = self._confinement(role)
        child = Child(
            ServiceStatus(role.name),
            confinement.wrap(sys.executable, "-P", "-m", role.module),
            provisions.environment(self._settings, role) | self._handouts.variables(role),
            self._layout.logs / f"{role.name}.log",
            until_ready=partial(self._serving, role.serves[0]),
            on_change=self._publish,
            start_seconds=_CONTROL_START_SECONDS if role in topology.CONTROL else START_SECONDS,
        )
        if role != topology.POSTGRES:
            return child

        async def accepts_connections() -> None:
            await (await connect(self._database_url, float("inf"))).close()

        return replace(
            child,
            argv=confinement.wrap(*postgres.command(self._layout)),
            until_ready=accepts_connections,
            stop_signal=postgres.STOP_SIGNAL,
        )

    def _confinement(self, role: Role) -> Confinement:
        is_postgres = role == topology.POSTGRES
        code = [postgres.programs(self._layout).parent] if is_postgres else None
        objects = self._settings.objects_folder if role.name == "controller" else None
        own = [self._layout.state(role.name), *([objects] if objects else [])]
        return Confinement(
            uid=role.uid(self._uid_base),
            groups=role.groups(self._uid_base),
            reveal=[str(path) for path in (*(code or prerequisites.code_folders()), *own)],
            orphan_signal=postgres.STOP_SIGNAL if is_postgres else signal.SIGTERM,
        )

    @retry(
        retry=retry_if_exception_type(UnavailableError) | retry_if_result(lambda ready: not ready),
        wait=POLLING,
    )
    async def _serving(self, endpoint: str) -> bool:
        if not self._layout.socket(endpoint).exists():
            return False
        async with dial(self._layout.address(endpoint)) as channel:
            health: Any = health_pb2_grpc.HealthStub(channel)
            request = health_pb2.HealthCheckRequest()
            answer = await call(health.Check, request, peer=endpoint, patience_seconds=0)
        return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)

    def _publish(self) -> None:
        with suppress(OSError):
            self._status.write(self._layout)
