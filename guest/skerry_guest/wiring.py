"""Devices and addresses, which are the same in every guest so that a snapshot restores anywhere.

The addresses come from 192.0.0.0/29, which RFC 7335 reserves for links that never leave a host,
so they collide with no network that a sandbox may be allowed to reach.
"""

from dataclasses import dataclass

AGENT_PORT = 1024
GUEST_CID = 3
PREFIX_LENGTH = 30
TOOLS_MOUNT = "/.skerry"
BUSYBOX = f"{TOOLS_MOUNT}/usr/bin/busybox"


@dataclass(frozen=True)
class Link:
    """A tap in the sandbox's namespace and the guest's network card behind it."""

    tap: str
    host_mac: str
    host_address: str
    guest_mac: str
    guest_address: str


TRAFFIC = Link("tap0", "06:00:c0:00:00:01", "192.0.0.1", "06:00:c0:00:00:02", "192.0.0.2")
# Carries the agent's protocol on a VMM that has no vsock.
CONTROL = Link("ctl0", "06:00:c0:00:00:05", "192.0.0.5", "06:00:c0:00:00:06", "192.0.0.6")
