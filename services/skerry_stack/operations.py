"""What `skerry setup`, `up` and `down` do."""

import asyncio
import os
import select
import signal
import sys
from contextlib import ExitStack, suppress

from skerry import config
from skerry.cli.output import describe_vmm
from skerry.errors import FailedPreconditionError, InvalidArgumentError, SkerryError
from skerry_common import renewal, tls
from skerry_common import settings as settings_file
from skerry_common.installation import Installation
from skerry_common.layout import Layout
from skerry_common.settings import PROXY_RESOLVES, Settings, is_any_address
from skerry_stack import (
    access,
    authority,
    daemon,
    leaving,
    postgres,
    prerequisites,
    status,
    systemd,
    topology,
)
from skerry_stack.handouts import Handouts
from skerry_stack.install import install, prepare_home
from skerry_stack.lock import exclusively
from skerry_stack.progress import showing_steps
from skerry_stack.supervisor import STOP_AT_ONCE, Plan, Supervisor
from skerry_stack.sweep import sweep

_STOP_SECONDS = 120


def setup() -> None:
    settings = _as_root()
    vmm, _ = prerequisites.choose_vmm(settings)
    with showing_steps() as steps:
        install(settings, vmm, steps)
    _say(f"The guest and the base template are ready in {settings.cache}.")


def up(*, detach: bool, join: str | None, no_node: bool) -> None:
    settings = _as_root()
    token = None if join is None else authority.read_token(join)
    is_joined = _is_joined(settings, token)
    if running := status.read(settings.home):
        if running.state != "running":
            raise FailedPreconditionError(f"the stack is {running.state}; wait for it to finish")
        if running.url:
            access.publish(settings, running.url)
        elif token:
            authority.enrol(settings, token)
        _say("Skerry was already running, and keeps the settings that it started with.")
        _announce(settings)
        return
    if is_joined and no_node:
        raise InvalidArgumentError("--no-node cannot be used on a node that joins with --join")
    prepare_home(settings.layout)
    with exclusively(settings.layout):
        prerequisites.check_code_is_readable()
        if not no_node:
            _check_node(settings, is_joined)
        if is_joined:
            _check_dataplane(settings, token)
            prerequisites.check_port(settings.dataplane_listen, "dataplane_listen")
            # Before the build, which can outlast a token.
            authority.enrol(settings, token)
        else:
            _check_control(settings, no_node)
    with ExitStack() as display:
        steps = display.enter_context(showing_steps())
        plan = Plan(
            None if no_node else install(settings, _vmm(settings, is_joined), steps), is_joined
        )
        steps.step("Starting the services")

        def on_ready() -> None:
            display.close()
            _announce(settings)
            systemd.notify_ready()

        if detach:
            daemon.start(settings, plan)
            on_ready()
        else:
            asyncio.run(Supervisor(settings, plan).run(on_ready))


def prepare_node(settings: Settings, token: tls.Identity | None) -> Installation:
    """What `up --join` does before it starts the services. They may be running already."""
    _is_joined(settings, token)
    _check_node(settings, is_joined=True)
    _check_dataplane(settings, token)
    authority.enrol(settings, token)
    with showing_steps() as steps:
        return install(settings, _vmm(settings, is_joined=True), steps)


def down(*, force: bool) -> None:
    prerequisites.check_machine()
    # The rest of the settings are not read, so that a mistake in them cannot prevent a stop.
    layout = Layout(config.home())
    running = status.read(layout.home)
    if count := not force and leaving.running_sandboxes(layout):
        cause = "the services that suspend it are not running, and `skerry up` starts them"
        try:
            if running:
                _say(f"==> Suspending {count} sandbox{'es' * (count > 1)}")
                asyncio.run(leaving.suspend_all(layout))
                cause = ""
        except SkerryError as error:
            cause = str(error)
        if cause:
            raise FailedPreconditionError(
                f"nothing was stopped, as a sandbox would be lost: {cause}; `skerry down --force` "
                "ends its processes and keeps its disk"
            )
    stop(layout)
    _say("Skerry has stopped." if running else f"Skerry was not running from {layout.home}.")


def stop(layout: Layout) -> None:
    """Ends the stack and its VMs at once."""
    if running := status.read(layout.home):
        _terminate(running.pid)
    # A supervisor sweeps as it stops. One that was killed has not.
    if (layout.home / "lock").exists():
        with exclusively(layout):
            sweep(layout)
    else:
        sweep(layout)
    sweep(layout.doctor)


def _as_root() -> Settings:
    prerequisites.check_machine()
    return settings_file.load()


def _is_joined(settings: Settings, token: tls.Identity | None) -> bool:
    if token is None and not settings.layout.joined.exists():
        return False
    # The other controller would know none of this stack's sandboxes, and remove them all.
    if settings.layout.state("controller").exists():
        raise FailedPreconditionError(
            f"{settings.home} is the home of a control side; give the node another SKERRY_HOME"
        )
    return True


def _vmm(settings: Settings, is_joined: bool) -> str:
    vmm, reason = prerequisites.choose_vmm(settings)
    if is_joined and vmm == "qemu" and settings.vmm == "auto":
        raise FailedPreconditionError(
            f"this node cannot run Firecracker, as {reason}; to emulate, set SKERRY_VMM=qemu"
        )
    return vmm


def _check_node(settings: Settings, is_joined: bool) -> None:
    prerequisites.check_node(_vmm(settings, is_joined))
    Handouts(settings, topology.NODE)
    if PROXY_RESOLVES in settings.egress_resolver and not settings.egress_proxy:
        raise InvalidArgumentError("egress_resolver leaves names to a proxy; set egress_proxy")


def _check_dataplane(settings: Settings, token: tls.Identity | None) -> None:
    advertised = settings.dataplane_advertise or settings.dataplane_listen
    if is_any_address(advertised):
        raise InvalidArgumentError(f"the API cannot dial {advertised}; set dataplane_advertise")
    known = renewal.addressed(token, settings) if token else authority.current(settings)
    controllers = known.controller if known else ()
    if config.is_loopback(advertised) and not all(map(config.is_loopback, controllers)):
        raise InvalidArgumentError(
            f"the API cannot reach this node at {advertised}; set dataplane_listen to this "
            "machine's own HOST:PORT"
        )


def _check_control(settings: Settings, no_node: bool) -> None:
    if settings.controller_address and not no_node:
        raise InvalidArgumentError(
            "with controller_address set, give --no-node for a replica of the control side, or "
            "--join for a node"
        )
    Handouts(settings, topology.CONTROL)
    objects = settings.objects_folder
    if (
        objects
        and objects.exists()
        and any(not each.name.startswith(("org-", "lost+")) for each in objects.iterdir())
    ):
        raise InvalidArgumentError(
            f"{objects} holds files that are not Skerry's; give object_store_url a new folder"
        )
    if not settings.database_url:
        postgres.programs(settings.layout)
    prerequisites.check_port(settings.api_listen, "api_listen")
    prerequisites.check_port(settings.http_address, "http_listen")
    prerequisites.check_port(settings.preview_address, "preview_listen")
    prerequisites.check_port(settings.e2b_address, "e2b_listen")
    if settings.e2b_tls_listen:
        prerequisites.check_port(settings.e2b_tls_listen, "e2b_tls_listen")
    if settings.controller_listen:
        prerequisites.check_port(settings.controller_listen, "controller_listen")
    if settings.credential_listener:
        prerequisites.check_port(settings.credential_listener, "credential_listen")


def _terminate(pid: int) -> None:
    with suppress(ProcessLookupError), os.fdopen(os.pidfd_open(pid)) as process:
        for number in (STOP_AT_ONCE, signal.SIGKILL):
            signal.pidfd_send_signal(process.fileno(), number)
            if select.select([process], [], [], _STOP_SECONDS)[0]:
                return


def _announce(settings: Settings) -> None:
    if running := status.read(settings.home):
        _say(f"Skerry is up at {running.url}" if running.url else "This node has joined.")
        if running.vmm:
            _say(f"VMM: {describe_vmm(running.vmm)}")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
