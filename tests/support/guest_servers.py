"""Servers for the tests of ports. This file is run in a guest, and they bind only its loopback."""

import base64
import hashlib
import json
import socket
import threading
from contextlib import suppress

WEB, ECHO, SPEAKS_FIRST, FLOOD = 8000, 8001, 8002, 8003


def echo(sock):
    """Says how much it heard, after its client has closed."""
    size = 0
    while data := sock.recv(1 << 16):
        sock.sendall(data)
        size += len(data)
    sock.sendall(b"%d" % size)


def speak_first(sock):
    sock.sendall(b"not HTTP\r\n\r\n")
    sock.shutdown(socket.SHUT_WR)
    print("heard", sock.makefile("rb").read(5).decode(), flush=True)


def flood(sock):
    sock.settimeout(2)
    try:
        while True:
            sock.sendall(bytes(1 << 16))
    except TimeoutError:
        print("held back", flush=True)


def chunks(file):
    while size := int(file.readline(), 16):
        yield file.read(size + 2)[:-2]


def web(sock):
    file = sock.makefile("rb")
    target = file.readline().split()[1].decode()
    lines = iter(lambda: file.readline().decode().strip(), "")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}

    def answer(status, *fields):
        sock.sendall("\r\n".join([f"HTTP/1.1 {status}", *fields, "", ""]).encode())

    if key := headers.get("sec-websocket-key"):
        digest = hashlib.sha1(key.encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
        accept = f"Sec-WebSocket-Accept: {base64.b64encode(digest).decode()}"
        answer("101 Switching Protocols", "Connection: Upgrade", "Upgrade: websocket", accept)
        while head := file.read(2):
            mask, data = file.read(4), file.read(head[1] & 127)
            plain = bytes(byte ^ mask[n % 4] for n, byte in enumerate(data))
            sock.sendall(bytes([head[0], len(plain)]) + plain)
            if head[0] & 15 == 8:
                return
    elif target == "/events":
        answer("200 OK", "Content-Type: text/event-stream")
        sock.sendall(b"data: first\n\n")
        with suppress(OSError):
            file.read()
        print("viewer left", flush=True)
    elif target == "/mirror":
        answer("200 OK")
        for chunk in chunks(file):
            sock.sendall(chunk)
    elif target == "/half":
        answer("200 OK", "Transfer-Encoding: chunked")
        sock.sendall(b"4\r\nhalf\r\n")
    else:
        size = len(file.read(int(headers.get("content-length", 0))))
        body = json.dumps({"target": target, "headers": headers, "size": size}).encode()
        cookies = ("Set-Cookie: own=1; Domain=localhost; Path=/", "Set-Cookie: skerry_preview=x")
        answer("200 OK", f"Content-Length: {len(body)}", *cookies)
        sock.sendall(body)


def serve(listener, handler):
    def handle(sock):
        with sock, suppress(OSError):
            handler(sock)

    while True:
        threading.Thread(target=handle, args=(listener.accept()[0],)).start()


if __name__ == "__main__":
    for port, handler in ((WEB, web), (ECHO, echo), (SPEAKS_FIRST, speak_first), (FLOOD, flood)):
        host, family = ("::1", socket.AF_INET6) if port == ECHO else ("127.0.0.1", socket.AF_INET)
        listener = socket.create_server((host, port), family=family)
        threading.Thread(target=serve, args=(listener, handler)).start()
    print("ready", flush=True)
