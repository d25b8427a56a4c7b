"""The sealed world's internet: a namespace with its own DNS, authority and servers, and no way on.

Most of its addresses are public ones, since the gateway treats those differently. They are this
world's own all the same: it has no route to any other holder of them.
"""

import asyncio
import base64
import functools
import json
import socket
import ssl
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import hypercorn.asyncio
import hypercorn.config
from cryptography import x509

from benchmarks.namespaces import HERE, new_namespace
from skerry_common import certificates
from skerry_common.certificates import Issuer
from tests.support import world
from tests.support.site import Site

# The node's own address on this network.
NODE = "11.0.0.1"
# Many sites share this one, as on a CDN.
SHARED = "11.0.0.10"
ELSEWHERE = "11.0.0.11"
RESOLVER = "11.0.0.53"
PROXY = "11.0.0.80"
LISTED, LISTED_RANGE = "10.77.0.10", "10.77.0.0/16"
UNLISTED = "10.88.0.10"
ADDRESSES = (SHARED, ELSEWHERE, RESOLVER, PROXY, LISTED, UNLISTED)

BANNER_PORT, BANNER = 22, b"SSH-2.0-sealed\r\n"
ECHO_PORT = 5432
CLIENT_CERTIFICATE_PORT = 9443
PROXY_PORT, PROXY_LOGIN = 3128, "node:pass word"


class Authority:
    def __init__(self, name):
        self._issuer = Issuer.new_root(name, timedelta(days=1), depth=0)
        self.pem = self._issuer.pem

    def sign(self, name):
        """Returns a certificate and its key, in PEM."""
        key = certificates.new_key()
        leaf = self._issuer.sign_leaf(x509.DNSName(name), key.public_key(), is_client=True)
        return leaf, certificates.private_pem(key)

    def load(self, context, name):
        with tempfile.NamedTemporaryFile("w") as chain:
            print(*self.sign(name), sep="", file=chain, flush=True)
            context.load_cert_chain(chain.name)
        return context

    def server_context(self, name, protocols=("h2", "http/1.1")):
        context = self.load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), name)
        context.set_alpn_protocols(protocols)
        return context


class Internet:
    def __init__(self, folder, namespace):
        self.namespace = namespace
        self.authority, self.proxy_authority = Authority("Sealed world"), Authority("Company proxy")
        self.ca_file, self.repositories = folder / "world.pem", folder
        self.ca_file.write_text(self.authority.pem)
        self.site = Site(self.repositories)
        # Any other name under .test is at SHARED.
        self.names = {
            "elsewhere.test": ELSEWHERE,
            "intranet.test": LISTED,
            "private.test": UNLISTED,
            "missing.test": None,
        }
        self.lookups = []
        self.proxied = []

    @property
    def settings(self):
        return {
            "egress_resolver": RESOLVER,
            "egress_internal_ranges": LISTED_RANGE,
            "egress_profiles": json.dumps({"forge": ["git.test", "GET files.test/releases"]}),
        }

    def packets_to(self, address):
        with self.namespace.entered():
            listing = subprocess.check_output(["nft", "-j", "list", "counter", "t", f"a{address}"])
        return json.loads(listing)["nftables"][-1]["counter"]["packets"]

    def bytes_sent(self):
        (link,) = json.loads(world.ip("-json", "-stats", "link", "show", "internet"))
        return link["stats64"]["rx"]["bytes"]

    @contextmanager
    def never_contacting(self, *addresses):
        before = [self.packets_to(address) for address in addresses]
        yield
        assert [self.packets_to(address) for address in addresses] == before

    @contextmanager
    def seeing_no_request(self):
        before = len(self.site.seen)
        yield
        assert self.site.seen[before:] == []

    async def serve(self, started):
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        demanding = self.authority.server_context("pinned.test")
        demanding.verify_mode = ssl.CERT_REQUIRED
        demanding.load_verify_locations(self.ca_file)
        servers = [
            await asyncio.start_server(functools.partial(_echo, BANNER), "0.0.0.0", BANNER_PORT),
            await asyncio.start_server(functools.partial(_echo, b""), "0.0.0.0", ECHO_PORT),
            await asyncio.start_server(
                functools.partial(_echo, b"known\n"), SHARED, CLIENT_CERTIFICATE_PORT, ssl=demanding
            ),
            await asyncio.start_server(self._proxy, PROXY, PROXY_PORT),
        ]
        resolver = socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind((RESOLVER, 53))
        loop.add_reader(resolver, self._resolve, resolver)

        config = hypercorn.config.Config()
        config.bind, config.insecure_bind = ["0.0.0.0:443", "0.0.0.0:8443"], ["0.0.0.0:80"]
        config.certfile = config.keyfile = "made for each name"
        config.create_ssl_context = self._site_context
        config.errorlog, config.graceful_timeout, config.backlog = None, 0, 1024
        config.keep_alive_timeout, config.keep_alive_max_requests = 600, 10**9

        async def until_stopped():
            started.set_result(lambda: loop.call_soon_threadsafe(stop.set))
            await stop.wait()

        # Clients that are cut off on purpose are no news.
        loop.set_exception_handler(lambda *_: None)
        with resolver, suppress(Exception):
            await hypercorn.asyncio.serve(self.site, config, shutdown_trigger=until_stopped)
        for server in servers:
            server.close()

    def _site_context(self):
        @functools.cache
        def for_name(name):
            authority = Authority("Unknown") if name == "untrusted.test" else self.authority
            protocols = ["http/1.1"] if name == "old.test" else ["h2", "http/1.1"]
            return authority.server_context(
                "another.test" if name == "misnamed.test" else name, protocols
            )

        context = for_name("default.test")
        context.sni_callback = lambda tls, name, _: setattr(
            tls, "context", for_name(name or "default.test")
        )
        return context

    def _resolve(self, sock):
        wire, sender = sock.recvfrom(4096)
        query = dns.message.from_wire(wire)
        question, response = query.question[0], dns.message.make_response(query)
        name, kind = question.name.to_text(True), dns.rdatatype.to_text(question.rdtype)
        self.lookups.append((name, kind))
        wildcard = f"*.{name.partition('.')[2]}"
        usual = self.names.get(wildcard, SHARED if name.endswith(".test") else None)
        address = self.names.get(name, usual)
        if address is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif data := {"A": address, "TXT": "sealed"}.get(kind):
            response.answer = [dns.rrset.from_text(question.name, 0, "IN", kind, data)]
        sock.sendto(response.to_wire(), sender)

    async def _proxy(self, reader, writer):
        """A company's proxy, which wants a login, and inspects TLS under its own authority."""
        head = await reader.readuntil(b"\r\n\r\n")
        method, target = head.decode().split()[:2]
        if b"Basic " + base64.b64encode(PROXY_LOGIN.encode()) not in head:
            writer.write(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
            return writer.close()
        self.proxied.append(f"{method} {target}")
        port = int(target.rpartition(":")[2]) if method == "CONNECT" else 80
        upstream_reader, upstream = await asyncio.open_connection(
            SHARED, 80 if port == 443 else port
        )
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            upstream.write(head.replace(target.encode(), b"/" + target.encode().split(b"/", 3)[3]))
        if port == 443:
            name = target.partition(":")[0]
            await writer.start_tls(self.proxy_authority.server_context(name, ["http/1.1"]))
        return await asyncio.gather(
            _echo(b"", reader, upstream), _echo(b"", upstream_reader, writer)
        )


async def _echo(greeting, reader, writer):
    with suppress(OSError):
        writer.write(greeting)
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


@contextmanager
def open_internet(folder):
    with new_namespace() as namespace:
        HERE.ip(
            f"link add internet type veth peer name eth0 netns {namespace.path}",
            f"address add {NODE}/24 dev internet",
            "link set internet up",
            *(f"route add {address} dev internet" for address in (LISTED, UNLISTED)),
        )
        # This is the sealed namespace's own setting. An emulated host reaches the internet by it.
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        namespace.ip(
            *(f"address add {address}/24 dev eth0" for address in ADDRESSES),
            "link set eth0 up",
            f"route add default via {NODE}",
        )
        rules = ["add table t", "add chain t c { type filter hook prerouting priority 0; }"]
        for address in ADDRESSES:
            rules += [
                f"add counter t a{address}",
                f"add rule t c ip daddr {address} tcp flags & syn == syn counter name a{address}",
                f"add rule t c ip daddr {address} meta l4proto != tcp counter name a{address}",
            ]
        internet, started = Internet(folder, namespace), Future()
        thread = threading.Thread(target=asyncio.run, args=(internet.serve(started),), daemon=True)
        with namespace.entered():
            subprocess.run(["nft", "-f", "-"], input="\n".join(rules), text=True, check=True)
            thread.start()
        stop = started.result(60)
        try:
            yield internet
        finally:
            stop()
            thread.join(10)
