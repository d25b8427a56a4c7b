"""Ends the TCP connections that led out of a guest before it was restored.

Their other ends are gone. A program that is only waiting to read would never find that out.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from skerry_guest import wiring

_NETLINK_SOCK_DIAG = 4
_LIST, _DESTROY, _FIRST_MESSAGE_TYPE = 20, 21, 16
_REQUEST, _DUMP = 0x1, 0x300
_ALL_BUT_LISTENING = 0xFFFFFFFF & ~(1 << 10)
_HEADER = struct.Struct("IHH8x")
# An inet_diag_sockid: two ports, two addresses of 16 bytes, an interface and a cookie.
_ID_BYTES = 48
_OWN = socket.inet_aton(wiring.TRAFFIC.guest_address)
_OWN_BY_FAMILY = {socket.AF_INET: _OWN + bytes(12), socket.AF_INET6: bytes(10) + b"\xff\xff" + _OWN}


def reset_outward() -> None:
    """A kernel that cannot do this still wakes."""
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as diag,
    ):
        for family, own in _OWN_BY_FAMILY.items():
            for id in list(_list(diag, family)):
                if id[4:20] == own != id[20:36]:
                    # Not on the socket that lists, where a refusal would be read as an entry.
                    with socket.socket(diag.family, diag.type, diag.proto) as other:
                        other.send(_request(_DESTROY, _REQUEST, family, id))


def _list(diag: socket.socket, family: int) -> Iterator[bytes]:
    diag.send(_request(_LIST, _REQUEST | _DUMP, family, bytes(_ID_BYTES)))
    while True:
        messages = diag.recv(1 << 16)
        while messages:
            length, kind, _ = _HEADER.unpack_from(messages)
            if kind < _FIRST_MESSAGE_TYPE:
                return
            yield messages[_HEADER.size + 4 :][:_ID_BYTES]
            messages = messages[(length + 3) & ~3 :]


def _request(kind: int, flags: int, family: int, id: bytes) -> bytes:
    body = struct.pack("BBxxI", family, socket.IPPROTO_TCP, _ALL_BUT_LISTENING) + id
    return _HEADER.pack(_HEADER.size + len(body), kind, flags) + body
