"""Runs as root in a guest, and makes the socket calls that a test sends it, one JSON line each."""

import json
import socket
import ssl
import sys

sockets = []


def connect(host, port, tls, sni, alpn, udp=False, source=None, seconds=60):
    sock = socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
    sock.settimeout(seconds)
    if source:
        sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        sock.bind((source, 0))
    sock.connect((host, port))
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(alpn)
        sock = context.wrap_socket(sock, server_hostname=sni)
    sockets.append(sock)
    return len(sockets) - 1


CALLS = {
    "connect": connect,
    "send": lambda number, data: sockets[number].sendall(bytes.fromhex(data)),
    "recv": lambda number, size: sockets[number].recv(size).hex(),
    "close": lambda number: sockets[number].close(),
}

for line in sys.stdin:
    call, arguments = json.loads(line)
    try:
        print(json.dumps([None, CALLS[call](**arguments)]), flush=True)
    except OSError as error:
        print(json.dumps([type(error).__name__, str(error)]), flush=True)
