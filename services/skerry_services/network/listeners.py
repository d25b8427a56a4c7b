"""Opens each namespace's listening sockets, and passes them to the gateway.

No copy is kept here. When the gateway dies its listeners go with it, and guests are refused.
"""

import asyncio
import socket
from contextlib import ExitStack, suppress

from skerry_common import handover, linux
from skerry_common.layout import Layout
from skerry_services.network import firewall, namespaces

_IP_PKTINFO = 8
_BACKLOG = 1024
_RECONNECT_SECONDS = 0.05


class Listeners:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # The machines whose namespace has come or gone since the gateway was told.
        self._untold: dict[str, None] = {}
        self._changed = asyncio.Event()

    def note_change(self, machine_id: str) -> None:
        self._untold[machine_id] = None
        self._changed.set()

    async def keep_handing_over(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._untold.clear()
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            with suppress(OSError), socket.socket(socket.AF_UNIX, kind) as gateway:
                gateway.connect(str(handover.socket_path(self._layout)))
                # The gateway never speaks, so this is readable only when it has gone.
                loop.add_reader(gateway, self._changed.set)
                try:
                    await self._tell(gateway)
                finally:
                    loop.remove_reader(gateway)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _tell(self, gateway: socket.socket) -> None:
        for path in list(self._layout.namespaces.glob("*")):
            await self._tell_of(gateway, path.name)
        await _send(gateway, handover.SYNCED, [])
        while True:
            self._changed.clear()
            while self._untold:
                del self._untold[machine_id := next(iter(self._untold))]
                await self._tell_of(gateway, machine_id)
            with suppress(BlockingIOError):
                gateway.recv(1)
                return
            await self._changed.wait()

    async def _tell_of(self, gateway: socket.socket, machine_id: str) -> None:
        with ExitStack() as opened:
            try:
                with linux.in_namespace(self._layout.namespace(machine_id)):
                    sockets = [opened.enter_context(each()) for each in (_open_tcp, _open_dns)]
            except OSError:
                if namespaces.is_assigned(self._layout, machine_id):
                    raise
                sockets = []
            verb = handover.OPEN if sockets else handover.CLOSE
            await _send(gateway, b"%s %s" % (verb, machine_id.encode()), sockets)


def _open_tcp() -> socket.socket:
    sock = _bind(socket.SOCK_STREAM, firewall.TCP_PORT)
    sock.listen(_BACKLOG)
    return sock


def _open_dns() -> socket.socket:
    sock = _bind(socket.SOCK_DGRAM, firewall.DNS_PORT)
    sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
    return sock


def _bind(kind: socket.SocketKind, port: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET, kind)
    # After a restart of this service, the gateway holds the old listener until it has the new.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    sock.bind(("0.0.0.0", port))
    return sock


async def _send(gateway: socket.socket, packet: bytes, sockets: list[socket.socket]) -> None:
    loop = asyncio.get_running_loop()
    while True:
        with suppress(BlockingIOError):
            socket.send_fds(gateway, [packet], [sock.fileno() for sock in sockets])
            return
        writable = asyncio.Event()
        loop.add_writer(gateway, writable.set)
        try:
            await writable.wait()
        finally:
            loop.remove_writer(gateway)
