"""Ending a TCP connection so that its peer cannot take what it has for the whole."""

import socket
import struct
from contextlib import suppress


def reset_on_close(sock: socket.socket) -> None:
    """Does nothing to one that is closed already."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
