"""Two ways to be a sandbox's client, with the same sockets, and HTTP spoken by hand over them.

`Guest` is root in the real VM. `StandIn` takes the VM's place on its link, for the tests that need
native speed or a library that the guest does not have.
"""

import builtins
import http.client
import io
import json
import socket
import ssl
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import dns.message
import h2.config
import h2.connection
import h2.events

from benchmarks.namespaces import Namespace, in_place_of_the_guest
from skerry_guest import wiring

SINKHOLE = wiring.TRAFFIC.host_address
_SAME = object()


class _Client:
    def lookup(self, name, kind="A", server=SINKHOLE, tcp=False):
        query = dns.message.make_query(name, kind).to_wire()
        with self.connect(server, 53, tls=False, udp=not tcp) as sock:
            sock.sendall(len(query).to_bytes(2) + query if tcp else query)
            return dns.message.from_wire(sock.recv(4096)[2 * tcp :])

    def resolve(self, name):
        return self.lookup(name).answer[0][0].address

    def get(self, url, method="GET", headers=()):
        scheme, _, authority, path = url.split("/", 3)
        host, _, port = authority.partition(":")
        tls = scheme == "https:"
        with self.connect(host, int(port or (443 if tls else 80)), tls=tls) as sock:
            return ask(sock, request(authority, f"/{path}", method, headers))


class Guest(_Client):
    def __init__(self, sandbox):
        self.sandbox = sandbox
        probe = Path(__file__).with_name("probe.py").read_text()
        self._process = sandbox.start(["python3", "-c", probe])
        self._output = self._process.output()

    def call(self, name, **arguments):
        self._process.write(json.dumps([name, arguments]) + "\n")
        line = b""
        while not line.endswith(b"\n"):
            line += next(self._output).data
        error, result = json.loads(line)
        if error:
            raise getattr(builtins, error, OSError)(result)
        return result

    def connect(self, host, port=443, *, tls=True, sni=_SAME, alpn=("http/1.1",), **options):
        sni = host if sni is _SAME else sni
        number = self.call("connect", host=host, port=port, tls=tls, sni=sni, alpn=alpn, **options)
        return _GuestSocket(self, number)


@dataclass
class _GuestSocket:
    guest: Guest
    number: int

    def sendall(self, data):
        self.guest.call("send", number=self.number, data=data.hex())

    def recv(self, size):
        return bytes.fromhex(self.guest.call("recv", number=self.number, size=size))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.guest.call("close", number=self.number)


class StandIn(_Client):
    def __init__(self, sandbox, namespace, root):
        self.sandbox = sandbox
        self.namespace = namespace
        self.root = root

    def connect(self, host, port=443, *, tls=True, sni=_SAME, alpn=("http/1.1",), udp=False):
        """Unlike the guest's probe, it verifies the gateway's certificate, and strictly."""
        address = host if host[-1].isdigit() else self.resolve(host)
        with self.namespace.entered():
            sock = socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
        sock.settimeout(60)
        sock.connect((address, port))
        name = host if sni is _SAME else sni
        return self.context(alpn).wrap_socket(sock, server_hostname=name) if tls else sock

    def context(self, alpn=("http/1.1",)):
        context = ssl.create_default_context(cadata=self.root)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(alpn)
        return context


@contextmanager
def stand_in(stack, node=None, client=None, **options):
    with (
        (client or stack.client).create(**options) as sandbox,
        in_place_of_the_guest(Namespace((node or stack).layout.namespace(sandbox.id))) as namespace,
    ):
        yield StandIn(sandbox, namespace, stack.sql("SELECT certificate FROM authority"))


@dataclass
class Answer:
    status: int = 0
    headers: dict = field(default_factory=dict)
    body: bytes = b""

    @property
    def text(self):
        return self.body.decode()


def request(host, target="/", method="GET", headers=(), body=""):
    lines = (f"{method} {target} HTTP/1.1", f"Host: {host}", *headers, "", body)
    return "\r\n".join(lines).encode()


class _Readable(io.RawIOBase):
    def __init__(self, sock):
        self._sock = sock

    def makefile(self, _):
        return io.BufferedReader(self, 1 << 16)

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self._sock.recv(min(len(buffer), 1 << 16))
        buffer[: len(data)] = data
        return len(data)


def begin(sock, raw):
    """Returns the response with its body unread."""
    sock.sendall(raw)
    response = http.client.HTTPResponse(_Readable(sock), method=raw.split()[0].decode())
    response.begin()
    return response


def ask(sock, raw):
    response = begin(sock, raw)
    headers = {name.lower(): value for name, value in response.getheaders()}
    return Answer(response.status, headers, response.read())


def is_closed(sock):
    """Reads until the other end closes. A connection that stays open fails by its timeout."""
    try:
        while sock.recv(1 << 16):
            pass
    except (ConnectionError, ssl.SSLError):
        pass
    except OSError as error:
        return not isinstance(error, TimeoutError)
    return True


class Http2:
    """A client that sends whatever headers it is told to."""

    def __init__(self, sock):
        self._sock = sock
        lax = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        self._h2 = h2.connection.H2Connection(
            h2.config.H2Configuration(header_encoding="latin-1", **lax)
        )
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(1 << 30)

    def send(self, authority, path="/", method="GET", headers=(), body=b""):
        stream = self._h2.get_next_available_stream_id()
        target = [(":scheme", "https"), (":path", path)] if method != "CONNECT" else []
        fields = [(":method", method), (":authority", authority), *target, *headers]
        self._h2.send_headers(stream, fields, end_stream=not body)
        if body:
            self._h2.send_data(stream, body, end_stream=True)
        return stream

    def ask(self, *arguments, **options):
        return self.answers([self.send(*arguments, **options)])[0]

    def answers(self, streams):
        """A stream that is reset, or on a connection that ends, has the status 0."""
        answers, waiting = {stream: Answer() for stream in streams}, set(streams)
        while waiting:
            self._sock.sendall(self._h2.data_to_send())
            data = self._sock.recv(1 << 16)
            for event in self._h2.receive_data(data):
                answer = answers.get(getattr(event, "stream_id", 0), Answer())
                if isinstance(event, h2.events.ResponseReceived):
                    answer.headers = dict(event.headers)
                    answer.status = int(answer.headers[":status"])
                elif isinstance(event, h2.events.DataReceived):
                    answer.body += event.data
                    if event.stream_id in answers:
                        self._h2.acknowledge_received_data(len(event.data), event.stream_id)
                elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                    waiting.discard(event.stream_id)
                elif isinstance(event, h2.events.ConnectionTerminated):
                    waiting.clear()
            if not data:
                break
        return list(answers.values())
