"""The gateway's end of `skerry_common.handover`."""

import asyncio
import socket
from pathlib import Path

from skerry_common import handover
from skerry_gateway.sandboxes import Sandboxes


def listen(path: Path) -> socket.socket:
    """Its folder's permissions decide who may connect."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    listener.bind(str(path))
    listener.listen()
    return listener


async def keep_receiving(listener: socket.socket, sandboxes: Sandboxes) -> None:
    """The listeners outlive a connection, so a restart of the network service stops no traffic."""
    loop = asyncio.get_running_loop()
    while True:
        network, _ = await loop.sock_accept(listener)
        readable = asyncio.Event()
        loop.add_reader(network, readable.set)
        try:
            await _receive(network, readable, sandboxes)
        except ConnectionError:
            pass
        finally:
            loop.remove_reader(network)
            network.close()


async def _receive(network: socket.socket, readable: asyncio.Event, sandboxes: Sandboxes) -> None:
    opened: set[str] | None = set()
    while True:
        try:
            packet, descriptors, _, _ = socket.recv_fds(network, handover.MAX_PACKET_BYTES, 2)
        except BlockingIOError:
            readable.clear()
            await readable.wait()
            continue
        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        verb, _, id = packet.partition(b" ")
        if verb == handover.OPEN and len(sockets) == 2:
            sandboxes.open_doors(id.decode(), *sockets)
            if opened is not None:
                opened.add(id.decode())
        elif verb == handover.CLOSE:
            sandboxes.close_doors(id.decode())
        elif verb == handover.SYNCED:
            sandboxes.close_doors_except(opened or ())
            opened = None
        else:
            # It has gone, or this process is out of descriptors. A new connection sends them all.
            for sock in sockets:
                sock.close()
            return
