"""The guest's agent as a process on this machine, where a sandbox's data plane will find it."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.namespaces import Namespace, new_namespace
from skerry_guest import wiring
from skerry_guest.agent.cgroups import Cgroups
from skerry_guest.agent.server import Agent

# The others would set this machine's clock, hostname and roots.
_HARMLESS_CALLS = ("run", "attach", "job", "keep_job", "abandon_job")


@contextmanager
def in_place_of_the_agent(sandbox: Namespace) -> Iterator[None]:
    """Its commands run on this machine, as root, in a namespace with no route out."""
    link, prefix = wiring.CONTROL, wiring.PREFIX_LENGTH
    with new_namespace() as own:
        sandbox.ip(
            f"link set {link.tap} down name retired",
            "address flush dev retired",
            f"link add {link.tap} up type veth peer name eth0 netns {own.path}",
            f"address add {link.host_address}/{prefix} dev {link.tap}",
        )
        own.ip(f"address add {link.guest_address}/{prefix} dev eth0", "link set eth0 up")
        with own.entered(), socket.create_server((link.guest_address, wiring.AGENT_PORT)) as door:
            door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            agent = subprocess.Popen([sys.executable, "-m", __name__], stdin=door.fileno())
        try:
            yield
        finally:
            agent.kill()
            agent.wait()


class _NoCgroups(Cgroups):
    def __init__(self) -> None:
        pass

    @contextmanager
    def entered(self, name: str) -> Iterator[None]:
        yield

    def release(self, name: str) -> None:
        pass


class _NativeAgent(Agent):
    def __init__(self) -> None:
        super().__init__(_NoCgroups())
        self._calls = {name: self._calls[name] for name in _HARMLESS_CALLS}


if __name__ == "__main__":
    asyncio.run(_NativeAgent().serve(socket.socket(fileno=sys.stdin.fileno())))
