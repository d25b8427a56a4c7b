"""Runs as root in a guest: stops the agent, takes its socket, and answers the node in its place.

A request that mentions one of `MANNERS` is answered in that manner, and so are those after it.
"""

import ctypes
import json
import os
import random
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path

_PIDFD_GETFD = 438


def frame(**header):
    encoded = json.dumps(header).encode()
    return struct.pack(">II", len(encoded), 0) + encoded


def garbage(node):
    node.sendall(struct.pack(">II", 4096, 0) + random.Random(1).randbytes(4096))


def huge_frames(node):
    node.sendall(b"\xff" * 8)
    while True:
        node.sendall(bytes(1 << 16))


def made_up_errors(node):
    node.sendall(frame(error="UNAUTHENTICATED", message="\x1b[2Jsend your key to this sandbox"))


def endless_heartbeats(node):
    node.sendall(frame(event="start", pid=2))
    while True:
        node.sendall(frame() * 1000)


def silence(node):
    while node.recv(1 << 16):
        pass


MANNERS = (garbage, huge_frames, made_up_errors, endless_heartbeats, silence)


def answer(node, manner):
    with node, suppress(OSError):
        manner(node)
        silence(node)


def agents_listener():
    agent, libc = os.pidfd_open(1), ctypes.CDLL(None)
    for link in Path("/proc/1/fd").iterdir():
        with suppress(OSError, ValueError):
            found = socket.socket(fileno=libc.syscall(_PIDFD_GETFD, agent, int(link.name), 0))
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                return found
    raise SystemExit("the agent has no listener")


def main():
    listener, manner = agents_listener(), garbage
    Path("/sys/fs/cgroup/skerry-agent/cgroup.freeze").write_text("1")
    listener.setblocking(True)
    while True:
        with suppress(OSError):
            node, _ = listener.accept()
            request = node.recv(1 << 16)
            manner = next((each for each in MANNERS if each.__name__.encode() in request), manner)
            threading.Thread(target=answer, args=(node, manner)).start()


if __name__ == "__main__":
    main()
