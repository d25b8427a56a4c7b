"""Builds namespaces, and names them by mounting them where the data plane can enter them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pyroute2 import IPRoute

from skerry_common import linux, tools
from skerry_common.layout import Layout
from skerry_guest import wiring
from skerry_services.network.firewall import RULES

_NUD_PERMANENT = 0x80
_LOOPBACK_INDEX = 1
_DELIVERY_TABLE = 100


def links_for(vmm: str) -> tuple[wiring.Link, ...]:
    return (wiring.TRAFFIC, wiring.CONTROL) if vmm == "qemu" else (wiring.TRAFFIC,)


def build(links: Sequence[wiring.Link]) -> int:
    """Returns a descriptor, which is all that keeps the new namespace alive."""
    with linux.in_namespace(None):
        add_taps(links)
        _deliver_locally(wiring.TRAFFIC)
        # This is the namespace's own setting. A refusal that is rate-limited becomes a timeout.
        Path("/proc/sys/net/ipv4/icmp_ratemask").write_text("0")
        tools.run("nft", "-f", "-", stdin=RULES)
        return os.open(linux.THREAD_NAMESPACE, os.O_RDONLY)


def add_taps(links: Sequence[wiring.Link]) -> None:
    with IPRoute() as netlink:
        for link in links:
            os.close(linux.open_tap(link.tap, persistent=True))
            with suppress(FileNotFoundError):
                Path(f"/proc/sys/net/ipv6/conf/{link.tap}/disable_ipv6").write_text("1")
            (index,) = netlink.link_lookup(ifname=link.tap)
            netlink.link("set", index=index, address=link.host_mac, state="up")
            netlink.addr(
                "add", index=index, address=link.host_address, prefixlen=wiring.PREFIX_LENGTH
            )
            # An ARP request lost around a restore would stall the first connection for a second.
            netlink.neigh(
                "add",
                ifindex=index,
                dst=link.guest_address,
                lladdr=link.guest_mac,
                state=_NUD_PERMANENT,
            )


def _deliver_locally(link: wiring.Link) -> None:
    """Whatever its destination, a packet from the guest is for this namespace's own sockets."""
    with IPRoute() as netlink:
        netlink.link("set", index=_LOOPBACK_INDEX, state="up")
        netlink.rule("add", iifname=link.tap, table=_DELIVERY_TABLE)
        netlink.route(
            "add",
            dst="0.0.0.0/0",
            oif=_LOOPBACK_INDEX,
            type="local",
            scope="host",
            table=_DELIVERY_TABLE,
        )


def assign(layout: Layout, machine_id: str, namespace: int) -> None:
    """Takes over the descriptor."""
    try:
        path = layout.namespace(machine_id)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch()
        linux.mount(f"/proc/self/fd/{namespace}", path, flags=linux.MS_BIND)
    finally:
        os.close(namespace)


def is_assigned(layout: Layout, machine_id: str) -> bool:
    return os.path.ismount(layout.namespace(machine_id))


def remove(layout: Layout, machine_id: str) -> None:
    path = layout.namespace(machine_id)
    linux.unmount(path)
    # Unlinking also detaches the copies of the mount that other mount namespaces hold.
    path.unlink(missing_ok=True)


def remove_all(layout: Layout) -> None:
    for path in list(layout.namespaces.glob("*")):
        remove(layout, path.name)
