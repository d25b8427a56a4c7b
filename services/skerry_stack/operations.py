"""What `skerry setup`, `up`, `down`, `node add` and `secret rotate-key` do."""

import asyncio
import os
import select
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from skerry import config
from skerry.cli.output import describe_vmm
from skerry.errors import FailedPreconditionError, InvalidArgumentError, SkerryError, quoted
from skerry.internal.v1 import credential_pb2, credential_pb2_grpc
from skerry_common import files, tls
from skerry_common import settings as settings_file
from skerry_common.calling import call, dial
from skerry_common.layout import Layout
from skerry_common.settings import PROXY_RESOLVES, Settings, split_address
from skerry_stack import (
    access,
    authority,
    certificate,
    daemon,
    leaving,
    postgres,
    prerequisites,
    roots,
    status,
)
from skerry_stack.install import install, prepare_home
from skerry_stack.lock import exclusively
from skerry_stack.progress import showing_steps
from skerry_stack.supervisor import STOP_AT_ONCE, Plan, Supervisor
from skerry_stack.sweep import sweep

_STOP_SECONDS = 120
_ANY_ADDRESS = ("0.0.0.0", "::")


def setup() -> None:
    settings = _as_root()
    vmm, _ = prerequisites.choose_vmm(settings)
    with showing_steps() as steps:
        install(settings, vmm, steps)
    _say(f"The guest and the base template are ready in {settings.cache}.")


def up(*, detach: bool, join: Path | None, no_node: bool) -> None:
    settings = _as_root()
    if running := status.read(settings.home):
        if running.state != "running":
            raise FailedPreconditionError(f"the stack is {running.state}; wait for it to finish")
        if running.url:
            access.publish(settings.layout, running.url)
        _say("Skerry was already running, and keeps the settings that it started with.")
        _announce(settings)
        return
    identity = _node_identity(settings, join)
    if identity and no_node:
        raise InvalidArgumentError("--no-node cannot be used on a node that joins with --join")
    prepare_home(settings.layout)
    with exclusively(settings.layout):
        _check_before_building(settings, identity, no_node)
    with ExitStack() as display:
        steps = display.enter_context(showing_steps())
        plan = Plan(
            None if no_node else install(settings, _vmm(settings, identity), steps), identity
        )
        steps.step("Starting the services")

        def on_ready() -> None:
            display.close()
            if identity:
                files.write_atomically(settings.layout.joined, identity.serialize(), durable=True)
            _announce(settings)

        if detach:
            daemon.start(settings, plan)
            on_ready()
        else:
            asyncio.run(Supervisor(settings, plan).run(on_ready))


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


def add_node(name: str, output: Path, controller: str | None, credential: str | None) -> None:
    settings = _as_root()
    controller = controller or settings.controller_listen
    if controller is None or settings.credential_listener is None:
        raise FailedPreconditionError(
            f"the controller takes no remote nodes; set controller_listen in "
            f"{settings.home / 'skerry.toml'}, and restart the stack"
        )
    _check_dialable("--controller", controller)
    if credential is None:
        # It listens beside the controller, and so is reached by the same name.
        listening = settings.credential_listener
        host, port = split_address(listening)
        is_elsewhere = settings.credential_listen and host not in _ANY_ADDRESS
        credential = listening if is_elsewhere else f"{controller.rpartition(':')[0]}:{port}"
    _check_dialable("--credential", credential)
    prepare_home(settings.layout)
    identity = authority.issue_for_node(settings.layout, name, controller, credential)
    files.write_atomically(output, identity.serialize(), owner=int(os.environ.get("SUDO_UID", 0)))
    _say(f"Copy {output} to the node, set dataplane_listen there, and run:")
    _say(f"    sudo skerry up --detach --join {output.name}")


def rotate_master_key() -> int:
    """Returns how many secrets there are."""
    prerequisites.check_machine()
    layout = Layout(config.home())
    if not (status.read(layout.home) and layout.socket("credential").exists()):
        raise FailedPreconditionError(
            f"no control side is running from {layout.home}; run this where one is"
        )

    async def ask() -> int:
        async with dial(layout.address("credential")) as channel:
            rotate = credential_pb2_grpc.CredentialServiceStub(channel).RotateMasterKey
            request = credential_pb2.RotateMasterKeyRequest()
            done = await call(rotate, request, peer="the credential service", timeout_seconds=None)
        return done.secrets

    return asyncio.run(ask())


def _check_dialable(option: str, address: str) -> None:
    try:
        host, _ = split_address(address)
    except ValueError as error:
        raise InvalidArgumentError(f"{option} cannot be {quoted(address)}: {error}") from None
    if host in _ANY_ADDRESS:
        raise InvalidArgumentError(f"a node cannot dial {address}; give {option} HOST:PORT")


def _as_root() -> Settings:
    prerequisites.check_machine()
    return settings_file.load()


def _node_identity(settings: Settings, join: Path | None) -> tls.Identity | None:
    if join is None and not settings.layout.joined.exists():
        return None
    # The other controller would know none of this stack's sandboxes, and remove them all.
    if settings.layout.state("controller").exists():
        raise FailedPreconditionError(
            f"{settings.home} is the home of a control side; give the node another SKERRY_HOME"
        )
    return authority.read_node_identity(join or settings.layout.joined)


def _vmm(settings: Settings, identity: tls.Identity | None) -> str:
    vmm, reason = prerequisites.choose_vmm(settings)
    if identity and vmm == "qemu" and settings.vmm == "auto":
        raise FailedPreconditionError(
            f"this node cannot run Firecracker, as {reason}; to emulate, set SKERRY_VMM=qemu"
        )
    return vmm


def _check_before_building(
    settings: Settings, identity: tls.Identity | None, no_node: bool
) -> None:
    prerequisites.check_code_is_readable()
    if not no_node:
        prerequisites.check_node(_vmm(settings, identity))
        roots.gather(settings)
        if PROXY_RESOLVES in settings.egress_resolver and not settings.egress_proxy:
            raise InvalidArgumentError("egress_resolver leaves names to a proxy; set egress_proxy")
    if identity:
        advertised = settings.dataplane_advertise or settings.dataplane_listen
        if split_address(advertised)[0] in _ANY_ADDRESS:
            raise InvalidArgumentError(f"the API cannot dial {advertised}; set dataplane_advertise")
        if config.is_loopback(advertised) and not config.is_loopback(identity.controller):
            raise InvalidArgumentError(
                f"the API cannot reach this node at {advertised}; set dataplane_listen to this "
                "machine's own HOST:PORT"
            )
        prerequisites.check_port(settings.dataplane_listen, "dataplane_listen")
        return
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
    if certificate.read(settings) and settings.e2b_tls_listen:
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
