"""Brings up the guest's network and opens the socket on which the node calls the agent."""

import os
import socket
import subprocess
from pathlib import Path

from skerry_guest import wiring
from skerry_guest.agent.acting import call_libc

_CLONE_NEWNET = 0x40000000
_BACKLOG = 1024


def configure() -> socket.socket:
    cards = {
        (card / "address").read_text().strip(): card.name
        for card in Path("/sys/class/net").iterdir()
    }
    # The control card leaves first: the kernel may have named it eth0.
    control_card = cards.get(wiring.CONTROL.guest_mac)
    listener = _listen_on_card(control_card) if control_card else _listen_on_vsock()
    _bring_up(cards[wiring.TRAFFIC.guest_mac], wiring.TRAFFIC)
    _busybox("ip", "route", "add", "default", "via", wiring.TRAFFIC.host_address)
    return listener


def is_node(peer: tuple[object, ...]) -> bool:
    """A program in the guest can reach a vsock listener by loopback, and must not become root."""
    return peer[0] in (socket.VMADDR_CID_HOST, wiring.CONTROL.host_address)


def _listen_on_vsock() -> socket.socket:
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, wiring.AGENT_PORT))
    listener.listen(_BACKLOG)
    return listener


def _listen_on_card(card: str) -> socket.socket:
    """Hides the card in a namespace that only the listener keeps alive.

    Nothing that the guest then does to its own links, routes or firewall cuts the node off.
    """
    guest = os.open("/proc/self/ns/net", os.O_RDONLY)
    call_libc("unshare", _CLONE_NEWNET)
    pid = str(os.getpid())
    in_guest = ("nsenter", f"-n/proc/{pid}/fd/{guest}", wiring.BUSYBOX)
    _busybox(*in_guest, "ip", "link", "set", card, "netns", pid)
    # A closed connection that lingers in a snapshot would reject its clones' reuse of the port.
    Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    _bring_up(card, wiring.CONTROL)
    address = (wiring.CONTROL.guest_address, wiring.AGENT_PORT)
    listener = socket.create_server(address, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    call_libc("setns", guest, _CLONE_NEWNET)
    os.close(guest)
    return listener


def _bring_up(card: str, link: wiring.Link) -> None:
    if card != "eth0":
        _busybox("ip", "link", "set", card, "name", "eth0")
    Path("/proc/sys/net/ipv6/conf/eth0/disable_ipv6").write_text("1")
    _busybox("ip", "address", "add", f"{link.guest_address}/{wiring.PREFIX_LENGTH}", "dev", "eth0")
    _busybox("ip", "link", "set", "lo", "up")
    _busybox("ip", "link", "set", "eth0", "up")
    # An ARP request lost around a restore would stall the first connection for a second.
    _busybox("arp", "-i", "eth0", "-s", link.host_address, link.host_mac)


def _busybox(*argv: str) -> None:
    subprocess.run([wiring.BUSYBOX, *argv], check=True)
