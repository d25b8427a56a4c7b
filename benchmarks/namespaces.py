"""Namespaces for the egress benchmark and tests: the upstreams', and a client's with no VM."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from skerry_common import linux
from skerry_guest import wiring


@dataclass(frozen=True)
class Namespace:
    path: Path

    def entered(self) -> AbstractContextManager[None]:
        return linux.in_namespace(self.path)

    def ip(self, *commands: str) -> None:
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


HERE = Namespace(Path(linux.THREAD_NAMESPACE))


@contextmanager
def new_namespace() -> Iterator[Namespace]:
    """Only a descriptor keeps it, so it cannot outlive this process and its children."""
    with linux.in_namespace(None):
        descriptor = os.open(linux.THREAD_NAMESPACE, os.O_RDONLY)
    try:
        namespace = Namespace(Path(f"/proc/{os.getpid()}/fd/{descriptor}"))
        namespace.ip("link set lo up")
        yield namespace
    finally:
        os.close(descriptor)


@contextmanager
def in_place_of_the_guest(sandbox: Namespace) -> Iterator[Namespace]:
    """Yields a namespace that is wired to the gateway as the sandbox's VM was.

    The firewall and the routing know the tap by name, so a veth with that name takes its place.
    """
    link, prefix = wiring.TRAFFIC, wiring.PREFIX_LENGTH
    with new_namespace() as client:
        sandbox.ip(
            f"link set {link.tap} down",
            f"address flush dev {link.tap}",
            f"link set {link.tap} name unplugged",
            f"link add {link.tap} type veth peer name eth0 netns {client.path}",
            f"address add {link.host_address}/{prefix} dev {link.tap}",
            f"link set {link.tap} up",
        )
        client.ip(
            f"address add {link.guest_address}/{prefix} dev eth0",
            "link set eth0 up",
            f"route add default via {link.host_address}",
        )
        yield client
