"""How a machine's listening sockets pass from the network service to the gateway.

gRPC cannot carry a descriptor, so this is a Unix packet socket of its own. The network service
dials, since the gateway may call nothing privileged. A packet is a verb and a machine's id. Each
connection begins with an OPEN for every machine and then SYNCED, on which the gateway closes the
listeners of any machine that it was not just given.
"""

from pathlib import Path

from skerry_common.layout import Layout

# Carries two descriptors: the TCP listener and the DNS socket.
OPEN = b"open"
CLOSE = b"close"
SYNCED = b"synced"
MAX_PACKET_BYTES = 128


def socket_path(layout: Layout) -> Path:
    return layout.socket("gateway").with_name("handover.sock")
