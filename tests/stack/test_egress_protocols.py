"""What passes through the gateway, and how. A native client stands in for the guest."""

import hashlib
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from websockets.sync.client import connect as open_websocket

from skerry_gateway import limits
from tests.support import internet as net
from tests.support.clients import Http2, ask, begin, is_closed, request, stand_in
from tests.support.site import BLOCK
from tests.support.waiting import eventually

TOKEN = "grpc-token-0123456789"
ALLOW = ["*.test", "rpc.test:50051,50052", "tls://pinned.test:9443", "tcp://db.test:22,5432"]


@pytest.fixture(scope="module")
def _client(stack):
    with stand_in(stack) as client:
        stack.client.secrets.set("rpc", TOKEN, hosts="rpc.test", sandbox=client.sandbox.id)
        yield client


@pytest.fixture
def client(_client):
    _client.sandbox.set_policy(ALLOW)
    return _client


@pytest.fixture
def curl(client, tmp_path):
    (tmp_path / "root.pem").write_text(client.root)

    def curl(host, path, *options, **streams):
        trust = ("--cacert", tmp_path / "root.pem", "--resolve", f"{host}:443:{net.SHARED}")
        with client.namespace.entered():
            argv = ["curl", "-sS", *trust, *options, f"https://{host}{path}"]
            return subprocess.run(argv, check=True, capture_output=True, **streams).stdout

    return curl


@pytest.mark.parametrize(
    ("host", "version", "upstream_version"),
    [
        ("api.test", "--http1.1", "1.1"),
        ("api.test", "--http2", "2"),
        ("old.test", "--http2", "1.1"),
    ],
)
def test_large_bodies_pass_whole_both_ways(
    curl, internet, tmp_path, host, version, upstream_version
):
    assert curl(host, "/blocks?count=300", version) == BLOCK * 300
    assert internet.site.last("/blocks?count=300").version == upstream_version
    content = bytes(range(251)) * 40_000
    (tmp_path / "upload").write_bytes(content)
    digest = hashlib.sha256(content).hexdigest().encode()
    assert curl(host, "/digest", version, "-T", tmp_path / "upload") == digest
    assert curl(host, "/digest", version, "-T", "-", input=content) == digest
    assert b"content-length: 20" in curl(host, "/", version, "--head").lower()


@pytest.mark.parametrize("way", ["http1", "http2", "tunnel"])
def test_a_reader_that_stalls_holds_back_the_sender(stack, client, internet, way):
    def has_stalled():
        sent.append(internet.bytes_sent())
        return len(sent) > 20 and sent[0] + len(BLOCK) < sent[-20] == sent[-1]

    sent, target = [internet.bytes_sent()], "/blocks?count=3000"
    if way == "tunnel":
        client.sandbox.set_policy("*")
    memory_kib = stack.resident_kib("gateway")
    port = 80 if way == "tunnel" else 443
    alpn = ["h2" if way == "http2" else "http/1.1"]
    with client.connect("api.test", port, tls=port == 443, alpn=alpn) as sock:
        if way == "http2":
            (speaker := Http2(sock)).send("api.test", target)
            assert speaker.ask("api.test").status == 200
        else:
            assert begin(sock, request("api.test", target)).status == 200
        eventually(has_stalled)
        assert stack.resident_kib("gateway") < memory_kib + 16 * 1024
        # Nearly all of this is in the kernel's socket buffers.
        assert sent[-1] - sent[0] < 64 << 20


def test_events_arrive_as_they_are_sent_and_a_client_that_leaves_frees_the_upstream(
    client, internet
):
    with client.connect("api.test") as sock:
        assert begin(sock, request("api.test", "/events?mark=left")).readline() == b"data: first\n"
    eventually(lambda: "left" in internet.site.abandoned)


def test_a_websocket_carries_text_and_binary(client):
    sock = client.connect("api.test", tls=False)
    with open_websocket("wss://api.test/", sock=sock, ssl=client.context(), max_size=None) as ws:
        assert ws.recv() == "you sent None"
        for message in ("héllo", BLOCK * 40):
            ws.send(message)
            assert ws.recv() == message


@pytest.mark.parametrize("host", ["api.test", "old.test"])
def test_many_streams_share_a_connection(client, host):
    with client.connect(host, alpn=["h2"]) as sock:
        speaker = Http2(sock)
        speaker.send(host, "/events")
        streams = [speaker.send(host, "/digest", "POST", body=b"%d" % n) for n in range(60)]
        digests = [answer.text for answer in speaker.answers(streams)]
    assert digests == [hashlib.sha256(b"%d" % n).hexdigest() for n in range(60)]


@pytest.fixture(scope="module")
def grpc_server(internet):
    def talk(requests, context):
        yield dict(context.invocation_metadata()).get("authorization", "none").encode()
        yield from requests
        context.set_trailing_metadata([("echo", TOKEN)])

    def fail(request, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    methods = {
        "Talk": grpc.stream_stream_rpc_method_handler(talk),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
    }
    server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("t", methods)])
    certificate, key = (part.encode() for part in internet.authority.sign("rpc.test"))
    with internet.namespace.entered():
        server.add_secure_port(
            f"{net.SHARED}:50051", grpc.ssl_server_credentials([(key, certificate)])
        )
        server.add_insecure_port(f"{net.SHARED}:50052")
    server.start()
    yield
    server.stop(0).wait()


GRPC_CLIENT = """
import grpc, queue, sys
address, authority, root = sys.argv[1:]
options = [("grpc.default_authority", authority)]
channel = (
    grpc.secure_channel(address, grpc.ssl_channel_credentials(root.encode()), options)
    if root else grpc.insecure_channel(address, options)
)
outbox = queue.Queue()
call = channel.stream_stream("/t/Talk")(iter(outbox.get, None), timeout=60)
print(next(call).decode())
for message in (b"word", bytes(range(256)) * 8000):
    outbox.put(message)
    assert next(call) == message
outbox.put(None)
assert list(call) == []
print(dict(call.trailing_metadata())["echo"])
print(channel.unary_unary("/t/Fail").future(b"").details())
"""


@pytest.mark.usefixtures("grpc_server")
@pytest.mark.parametrize("port", [50051, 50052], ids=["tls", "plain"])
def test_grpc_streams_both_ways_with_its_trailers(client, port):
    root, hidden = client.root if port == 50051 else "", "*" * len(TOKEN)
    argv = [sys.executable, "-c", GRPC_CLIENT, f"{net.SHARED}:{port}", f"rpc.test:{port}", root]
    with client.namespace.entered():
        lines = subprocess.check_output(argv, text=True).splitlines()
    assert lines == [f"Bearer {hidden}" if root else "none", hidden, "no such thing"]


def test_a_tls_rule_leaves_pinning_and_client_certificates_alone(client, internet):
    context = internet.authority.load(
        ssl.create_default_context(cafile=internet.ca_file), "me.test"
    )
    with client.connect("pinned.test", net.CLIENT_CERTIFICATE_PORT, tls=False) as sock:
        assert context.wrap_socket(sock, server_hostname="pinned.test").recv(10) == b"known\n"


def test_a_client_that_pins_under_a_plain_rule_is_told_which_rule_it_needs(stack, client, internet):
    context = ssl.create_default_context(cafile=internet.ca_file)
    with client.connect("strict.test", tls=False) as sock, pytest.raises(ssl.SSLError):
        context.wrap_socket(sock, server_hostname="strict.test")
    eventually(lambda: "tls://strict.test" in stack.ok("audit", "--host", "strict.test"))


@pytest.mark.parametrize("rule", ["tcp://db.test:22,5432", "11.0.0.8/29", net.SHARED, "*"])
def test_plain_tcp_passes_whoever_speaks_first_and_with_a_half_close(client, rule):
    client.sandbox.set_policy(rule)
    address = client.resolve("db.test") if "db" in rule else net.SHARED
    with client.connect(address, net.BANNER_PORT, tls=False) as sock:
        assert sock.recv(100) == net.BANNER
    with client.connect(address, net.ECHO_PORT, tls=False) as sock, ThreadPoolExecutor() as pool:
        content = b"GET key\r\n" + BLOCK * 200
        echoed = pool.submit(lambda: sock.makefile("rb").read())
        sock.sendall(content)
        sock.shutdown(socket.SHUT_WR)
        assert echoed.result() == content


def test_the_whole_internet_is_unterminated_but_for_what_needs_reading(client, internet):
    client.sandbox.set_policy("*", deny=["other.test", "POST shop.test", net.ELSEWHERE])
    world = ssl.create_default_context(cafile=internet.ca_file)
    with client.connect("api.test", tls=False) as sock:
        secure = world.wrap_socket(sock, server_hostname="api.test")
        assert ask(secure, request("api.test")).status == 200
    assert client.get("https://rpc.test/echo").headers["x-echo"] == f"Bearer {'*' * len(TOKEN)}"
    assert client.get("https://shop.test/").status == 200
    with internet.seeing_no_request(), internet.never_contacting(net.ELSEWHERE):
        assert client.get("https://shop.test/", "POST").status == 403
        for url in ("https://other.test/", "https://elsewhere.test/", f"http://{net.ELSEWHERE}/"):
            assert "--deny" in client.get(url).text
        for port in (80, 443):
            with client.connect(net.SHARED, port, tls=port == 443, sni="other.test") as sock:
                assert ask(sock, request("other.test")).status == 403


def test_a_new_policy_closes_only_the_connections_that_it_does_not_allow(client):
    kept, idle, busy = (client.connect(host) for host in ("api.test", "idle.test", "busy.test"))
    tunnel, kept_tunnel = (client.connect("db.test", port, tls=False) for port in (22, 5432))
    kept_tunnel.sendall(b"1")
    assert (tunnel.recv(100), kept_tunnel.recv(1)) == (net.BANNER, b"1")
    assert ask(kept, request("api.test")).status == ask(idle, request("idle.test")).status == 200
    assert begin(busy, request("busy.test", "/events")).status == 200
    client.sandbox.set_policy(["api.test", "busy.test/other", "tcp://db.test:5432"])
    assert all(map(is_closed, (idle, busy, tunnel)))
    kept_tunnel.sendall(b"2")
    assert (ask(kept, request("api.test")).status, kept_tunnel.recv(1)) == (200, b"2")
    client.sandbox.set_policy(["api.test", "tcp://db.test:5432"], deny="11.0.0.0/24")
    assert all(map(is_closed, (kept, kept_tunnel)))
    client.sandbox.set_policy(["intranet.test", "api.test"])
    inward, outward = client.connect("intranet.test"), client.connect("api.test")
    assert begin(inward, request("intranet.test", "/events")).status == 200
    assert ask(outward, request("api.test")).status == 200
    client.sandbox.set_policy("*")
    assert (is_closed(inward), ask(outward, request("api.test")).status) == (True, 200)


def test_streams_past_a_sandboxs_limit_are_refused_and_free_their_places(client, internet):
    with ExitStack() as held:
        statuses = []
        for _ in range(limits.MAX_STREAMS // 90 + 1):
            speaker = Http2(held.enter_context(client.connect("api.test", alpn=["h2"])))
            for _ in range(90):
                speaker.send("api.test", "/events")
            statuses.append(speaker.ask("api.test").status)
    assert (set(statuses[:-1]), statuses[-1]) == ({200}, 0)
    with client.connect("api.test", alpn=["h2"]) as sock:
        speaker = Http2(sock)
        eventually(lambda: speaker.ask("api.test").status == 200)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://untrusted.test/", "its certificate is not valid"),
        ("https://misnamed.test/", "Hostname mismatch"),
        ("https://api.test:5432/", "its TLS handshake failed"),
        ("http://api.test:5432/", "it gave no valid answer"),
        ("http://api.test:81/", "connection refused"),
    ],
)
def test_an_upstream_that_fails_gets_a_502_with_the_cause(client, internet, url, cause):
    client.sandbox.set_policy("*.test:81,443,5432")
    with internet.seeing_no_request():
        answer = client.get(url)
    assert (answer.status, cause in answer.text) == (502, True), answer.text
    assert client.lookup("missing.test").rcode().name == "NXDOMAIN"


def test_a_head_past_the_limit_is_refused(client):
    answer = client.get("https://api.test/", headers=[f"X-{n}: {'x' * 1000}" for n in range(70)])
    assert (answer.status, "longer than 65536" in answer.text) == (400, True)


def test_a_deleted_sandbox_leaves_nothing_in_the_gateway(stack, internet):
    before = stack.sockets("gateway")
    with stand_in(stack, allow="api.test") as other:
        sock = other.connect("api.test")
        assert begin(sock, request("api.test", "/events?mark=deleted")).status == 200
        # Two listeners, and the two halves of the connection.
        its_own = stack.sockets("gateway") - before
        assert len(its_own) >= 4
    eventually(lambda: not its_own & stack.sockets("gateway"))
    eventually(lambda: "deleted" in internet.site.abandoned)
