"""The gateway beside mitmproxy and beside a direct connection, with no VM in the way.

    sudo .venv/bin/python -m benchmarks.egress [--mitmdump PATH] [--rounds 5]

It needs nginx, wrk, curl and mitmproxy's mitmdump. It moves into a network namespace of its own,
with nginx in a second one, and a client in a third that takes the place of a sandbox's VM. The
sides take turns. Run `skerry setup` first, since nothing can be downloaded from in there.
"""

import argparse
import http.client
import os
import re
import shutil
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

from cryptography import x509
from tenacity import retry, stop_after_delay, wait_fixed

from benchmarks.namespaces import HERE, Namespace, in_place_of_the_guest, new_namespace
from skerry import Client
from skerry.cli.output import print_table
from skerry_common import certificates, linux
from skerry_common.certificates import Issuer
from skerry_common.layout import Layout
from skerry_stack import status
from skerry_stack.bench.host import hardware
from skerry_stack.bench.stacks import NO_POOLS, own_stack

NODE, UPSTREAM, MITMPROXY_PORT = "11.0.0.1", "11.0.0.10", 8080
# One site under three names, so that each can have a rule of its own.
PLAIN, WITH_SECRET, UNREAD = NAMES = ("plain.bench.test", "secret.bench.test", "unread.bench.test")
ALLOW = [PLAIN, WITH_SECRET, f"tls://{UNREAD}", f"tcp://{UNREAD}:80"]
MITMPROXY = "mitmproxy.bench.test"
CONNECTIONS = 16
LOAD_SECONDS = 5
LARGE_BYTES = 2 * 10**9
IDLE_SANDBOXES = 40
ROTATIONS = 10

NGINX = """
user root; daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    access_log off; keepalive_requests 100000000; root .;
    client_body_temp_path tmp; proxy_temp_path tmp;
    fastcgi_temp_path tmp; scgi_temp_path tmp; uwsgi_temp_path tmp;
    server {
        listen 80; listen 443 ssl http2; ssl_certificate site.pem; ssl_certificate_key site.pem;
        location = /echo { return 200 $http_authorization; }
    }
}
"""


@contextmanager
def serving(namespace: Namespace, address: tuple[str, int], *argv: str | Path) -> Iterator[None]:
    with namespace.entered():
        server = subprocess.Popen(argv, stdout=sys.stderr)
    try:
        connect = retry(stop=stop_after_delay(60), wait=wait_fixed(0.1))(socket.create_connection)
        connect(address).close()
        yield
    finally:
        server.terminate()
        server.wait()


@contextmanager
def world(folder: Path, mitmdump: str) -> Iterator[Namespace]:
    """Yields the namespace of mitmproxy's client, which is one link away as a sandbox is."""
    authority, key = (
        Issuer.new_root("Benchmark", timedelta(days=1), depth=0),
        certificates.new_key(),
    )
    leaf = authority.sign_leaf(x509.DNSName("*.bench.test"), key.public_key())
    contents = {
        "root.pem": authority.pem,
        "site.pem": leaf + certificates.private_pem(key),
        "nginx.conf": NGINX,
        "hosts": f"127.0.0.1 localhost\n{UPSTREAM} {' '.join(NAMES)}\n{NODE} {MITMPROXY}\n",
        "small": "x" * 1024,
        "large": "",
    }
    for name, content in contents.items():
        (folder / name).write_text(content)
        (folder / name).chmod(0o644)
    os.truncate(folder / "large", LARGE_BYTES)
    os.environ["SSL_CERT_FILE"] = str(folder / "root.pem")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]

    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWNS)
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SLAVE)
    linux.mount(folder / "hosts", "/etc/hosts", flags=linux.MS_BIND)
    HERE.ip("link set lo up")
    with new_namespace() as upstream, new_namespace() as client:
        for name, namespace, near, far in (
            ("upstream", upstream, NODE, UPSTREAM),
            ("client", client, "11.0.1.1", "11.0.1.2"),
        ):
            HERE.ip(
                f"link add {name} up type veth peer name eth0 netns {namespace.path}",
                f"address add {near}/24 dev {name}",
            )
            namespace.ip(
                f"address add {far}/24 dev eth0",
                "link set eth0 up",
                f"route add default via {near}",
            )
        nginx = ("nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf")
        mitmproxy = (
            *(
                mitmdump,
                "--quiet",
                "--set=block_global=false",
                f"--mode=reverse:https://{PLAIN}@{MITMPROXY_PORT}",
            ),
            *(f"--set=confdir={folder}", f"--set=ssl_verify_upstream_trusted_ca={folder}/root.pem"),
        )
        with (
            serving(upstream, (UPSTREAM, 443), *nginx),
            serving(HERE, (NODE, MITMPROXY_PORT), *mitmproxy),
        ):
            yield client


def requests_per_second(client: Namespace, host: str) -> float:
    load = ("wrk", "-t1", f"-c{CONNECTIONS}", f"-d{LOAD_SECONDS}", f"https://{host}/small")
    with client.entered():
        report = subprocess.check_output(load, text=True)
    assert not re.search("Non-2xx|Socket errors", report), report
    return float(re.findall(r"Requests/sec: *([0-9.]+)", report)[0])


def download(client: Namespace, url: str, *options: str) -> subprocess.Popen[str]:
    argv = ("curl", "-sSfk", "-o/dev/null", "-w%{size_download} %{speed_download}", *options, url)
    with client.entered():
        return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)


def megabytes_per_second(curl: subprocess.Popen[str]) -> float:
    size, speed = curl.communicate()[0].split()
    assert int(size) == LARGE_BYTES
    return float(speed) / 1e6


def compare(title: str, rounds: int, sides: Mapping[str, Callable[[], float]]) -> None:
    """The first side is the baseline."""
    samples = [[measure() for measure in sides.values()] for _ in range(rounds)]
    medians = [statistics.median(side) for side in zip(*samples, strict=True)]
    rows = ((n, f"{m:.0f}", f"{m / medians[0]:.2f}") for n, m in zip(sides, medians, strict=True))
    print_table([(title, "MEDIAN", "RATIO"), *rows])
    print(flush=True)


@dataclass(frozen=True)
class Gateway:
    layout: Layout

    def resident_kib(self) -> int:
        """Its own memory. The kernel takes back the pages of its code whenever it likes."""
        running = status.read(self.layout.home)
        assert running is not None
        (pid,) = (service.pid for service in running.services if service.name == "gateway")
        return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])

    @contextmanager
    def sandbox(self) -> Iterator[Namespace]:
        with (
            Client().create(allow=ALLOW, secrets="bench", memory_mib=256) as sandbox,
            in_place_of_the_guest(Namespace(self.layout.namespace(sandbox.id))) as client,
        ):
            yield client


def idle_cost(gateway: Gateway) -> None:
    """Each has a policy and a secret, and has made a request. The first few warm the gateway up."""
    with ExitStack() as sandboxes:
        sizes_kib = []
        for _ in range(3 + IDLE_SANDBOXES):
            client = sandboxes.enter_context(gateway.sandbox())
            assert download(client, f"https://{WITH_SECRET}/small").communicate()[0][:4] == "1024"
            sizes_kib.append(gateway.resident_kib())
    each_kib = (sizes_kib[-1] - sizes_kib[2]) / IDLE_SANDBOXES
    print(f"An idle sandbox adds {each_kib:.0f} KiB to the gateway, over {IDLE_SANDBOXES}.\n")


def memory_over_a_download(gateway: Gateway, client: Namespace) -> None:
    rows = []
    for name, host, option in (
        ("HTTP/1.1", PLAIN, "--http1.1"),
        ("HTTP/1.1, redacted", WITH_SECRET, "--http1.1"),
        ("HTTP/2, redacted", WITH_SECRET, "--http2"),
    ):
        sizes_kib = [gateway.resident_kib()]
        curl = download(client, f"https://{host}/large", option)
        while curl.poll() is None:
            sizes_kib.append(gateway.resident_kib())
            time.sleep(0.05)
        mib = (f"{kib / 1024:.1f}" for kib in (sizes_kib[0], max(sizes_kib)))
        rows.append((name, f"{megabytes_per_second(curl):.0f}", *mib))
    print_table([("2 GB, TERMINATED", "MB/S", "MIB BEFORE", "MIB AT PEAK"), *rows])


def rotation_delay(client: Namespace) -> None:
    """The echo is redacted, and its length tells which value was sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection, seconds = http.client.HTTPSConnection(WITH_SECRET, context=context), []
    with client.entered():
        connection.connect()
    for length in range(41, 41 + ROTATIONS):
        Client().secrets.set("bench", os.urandom(length).hex()[:length])
        started, echo = time.perf_counter(), b""
        while echo.count(b"*") != length:
            connection.request("GET", "/echo")
            echo = connection.getresponse().read()
        seconds.append(time.perf_counter() - started)
    print(
        f"\nThe slowest of {ROTATIONS} rotations reached its connection in {max(seconds):.2f} s.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mitmdump", default="mitmdump")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for program in ("nginx", "wrk", "curl", options.mitmdump):
        if not shutil.which(program):
            sys.exit(f"{program} is not installed")
    version = subprocess.check_output([options.mitmdump, "--version"], text=True).splitlines()[0]
    rounds = max(options.rounds, 1)
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        world(Path(folder), options.mitmdump) as beside_mitmproxy,
        own_stack(**NO_POOLS) as stack,
    ):
        stack.become_default()
        print(f"{hardware()}, {version}, {rounds} rounds\n")
        Client().secrets.set("bench", os.urandom(20).hex(), hosts=WITH_SECRET)
        gateway = Gateway(stack.layout)
        idle_cost(gateway)
        with gateway.sandbox() as client:
            memory_over_a_download(gateway, client)
            rotation_delay(client)
            rates = {
                "mitmproxy": partial(
                    requests_per_second, beside_mitmproxy, f"{MITMPROXY}:{MITMPROXY_PORT}"
                ),
                "gateway": partial(requests_per_second, client, PLAIN),
                "gateway, with a secret": partial(requests_per_second, client, WITH_SECRET),
            }
            compare("KEEP-ALIVE REQUESTS A SECOND", rounds, rates)
            for title, scheme in (("TLS", "https"), ("PLAIN TCP", "http")):

                def speed(start: Namespace, url: str = f"{scheme}://{UNREAD}/large") -> float:
                    return megabytes_per_second(download(start, url, "--http1.1"))

                speeds = {"direct": partial(speed, HERE), "gateway": partial(speed, client)}
                compare(f"UNTERMINATED {title}, MB/S", rounds, speeds)


if __name__ == "__main__":
    main()
