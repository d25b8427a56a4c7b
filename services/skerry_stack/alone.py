"""`skerry serve`: one service to a container, with no supervisor.

A service of the control side shares no file with another, and runs as whoever starts it. A node's
six share a home and `/run`, which a seventh, `node`, prepares and at the end clears up.
"""

import asyncio
import fcntl
import os
import signal
import sys
from pathlib import Path
from typing import BinaryIO, NoReturn

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from skerry.errors import FailedPreconditionError, InvalidArgumentError, quoted
from skerry_common import renewal
from skerry_common import settings as settings_file
from skerry_common.installation import Installation
from skerry_common.layout import Layout
from skerry_common.settings import Settings
from skerry_services.volume import mounting
from skerry_stack import (
    authority,
    confine,
    leaving,
    operations,
    prerequisites,
    provisions,
    status,
    topology,
)
from skerry_stack.handouts import Handouts
from skerry_stack.install import prepare_home
from skerry_stack.lock import exclusively
from skerry_stack.sweep import sweep
from skerry_stack.topology import Role

_NODE = "node"
_ROLES = {role.name: role for role in (*topology.CONTROL, *topology.NODE)}
# Their defaults lead to a process or a folder beside the service, and a container has none.
_NEEDED = {
    "api": ("database_url", "cluster_secrets", "controller_address", "credential_address"),
    "controller": (
        *("database_url", "cluster_secrets", "controller_listen", "credential_address"),
        "object_store_url",
    ),
    "credential": ("database_url", "cluster_secrets", "credential_listen"),
}
# After a reboot, an engine starts all of a node's containers at once.
_PREPARATION_SECONDS = 120


def serve(name: str, ready_file: Path | None) -> None:
    if name != _NODE and name not in _ROLES:
        raise InvalidArgumentError(
            f"there is no service {quoted(name)}; give one of {', '.join((*_ROLES, _NODE))}"
        )
    if ready_file and name != _NODE:
        raise InvalidArgumentError(f"--ready-file is for node alone; {name} has /readyz")
    # A container's first process is sent no signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    settings = settings_file.load()
    if status.read(settings.home):
        raise FailedPreconditionError(
            f"`skerry up` is running from {settings.home}; give {name} another SKERRY_HOME"
        )
    if name == _NODE:
        _keep_node(settings, ready_file)
    elif _ROLES[name] in topology.NODE:
        _run_on_node(settings, _ROLES[name])
    else:
        _run_on_control_side(settings, _ROLES[name])


def leave() -> None:
    prerequisites.check_machine()
    layout = settings_file.load().layout
    try:
        installation = Installation.read(layout)
    except FileNotFoundError:
        raise FailedPreconditionError(f"no node is running from {layout.home}") from None
    # In a container, root may have no right to that service's certificate.
    if not os.access(layout.state("vm"), os.X_OK):
        _become(_ROLES["vm"], installation)
    asyncio.run(leaving.leave(layout))


def _run_on_control_side(settings: Settings, role: Role) -> NoReturn:
    if unset := [name for name in _NEEDED.get(role.name, ()) if not getattr(settings, name)]:
        variables = ", ".join(f"SKERRY_{name.upper()}" for name in unset)
        raise InvalidArgumentError(f"to run alone, {role.name} needs {variables}")
    # It reads the operator's files where they are, so this only checks them.
    Handouts(settings, [role])
    layout = settings.layout
    objects = [settings.objects_folder] if role.name == "controller" else []
    sockets = (layout.socket(endpoint).parent for endpoint in role.serves)
    for folder in filter(None, (layout.state(role.name), *sockets, *objects)):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    _execute(role, provisions.environment(settings, role))


def _run_on_node(settings: Settings, role: Role) -> NoReturn:
    prerequisites.check_machine()
    with _presence(settings.layout) as presence:
        fcntl.flock(presence, fcntl.LOCK_SH)
        os.set_inheritable(presence.fileno(), True)
        installation, handouts = _once_prepared(settings.layout), Handouts(settings, [role])
        _become(role, installation)
        handouts.write(installation.uid_base)
        _execute(role, provisions.environment(settings, role) | handouts.variables(role))


def _keep_node(settings: Settings, ready_file: Path | None) -> None:
    prerequisites.check_machine()
    layout, token = settings.layout, settings.secret(_NODE, renewal.token_file(_NODE))
    if not (token.exists() or layout.joined.exists()):
        raise InvalidArgumentError(
            "a new node needs a join token; set SKERRY_CLUSTER_SECRETS to a folder with a "
            f"{token.name}"
        )
    prepare_home(layout)
    with exclusively(layout), _presence(layout) as presence:
        given = authority.read_token(str(token)) if token.exists() else None
        installation = operations.prepare_node(settings, given)
        provisions.make_folders(settings, topology.NODE, installation.uid_base)
        # Here, so that the volume service needs no right to mount or to use a device.
        mounting.mount(layout, settings.pool_size_gib)
        installation.write(layout)
        asyncio.run(_stay(ready_file))
        try:
            fcntl.flock(presence, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        if count := leaving.running_sandboxes(layout):
            print(f"Sandboxes that go on running: {count}.", file=sys.stderr)
        else:
            sweep(layout)


async def _stay(ready_file: Path | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if ready_file:
        ready_file.touch()
    print("The node is prepared.", file=sys.stderr, flush=True)
    await stop.wait()


def _presence(layout: Layout) -> BinaryIO:
    """Each of a node's services holds a shared lock on it, so nothing is swept from under one."""
    path = layout.runtime.with_suffix(".lock")
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), "rb")


def _once_prepared(layout: Layout) -> Installation:
    try:
        return Retrying(
            retry=retry_if_exception_type(FileNotFoundError),
            stop=stop_after_delay(_PREPARATION_SECONDS),
            wait=wait_fixed(0.2),
            reraise=True,
        )(Installation.read, layout)
    except FileNotFoundError:
        raise FailedPreconditionError(
            f"the node in {layout.home} is not prepared; run `skerry serve node` with the same "
            "SKERRY_HOME and /run"
        ) from None


def _become(role: Role, installation: Installation) -> None:
    if uid := role.uid(installation.uid_base):
        confine.become(uid, role.groups(installation.uid_base))


def _execute(role: Role, environment: dict[str, str]) -> NoReturn:
    os.umask(0o077)
    os.execve(sys.executable, [sys.executable, "-P", "-m", role.module], environment)
