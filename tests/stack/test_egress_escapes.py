"""Each row of the table in docs/security.md, tried as root from a real guest.

What counts is what the sealed world saw: its packet counters, its resolver's log, and its site's.
"""

import os
import re
import signal
import socket
import subprocess

import pytest

from skerry_gateway import limits
from tests.support import internet as net
from tests.support.clients import SINKHOLE, Guest, Http2, ask, is_closed, request, stand_in
from tests.support.waiting import eventually

ALLOW = [
    "api.test",
    "*.wild.test",
    "bücher.test",
    "GET docs.test/public",
    "shop.test",
    "tls://pinned.test",
    "tcp://db.test:5432",
    "moving.test:1-65535",
    "intranet.test",
]
DENY = ["shop.test/admin", "secret.wild.test"]


@pytest.fixture(scope="module")
def guest(stack):
    with stack.client.create(allow=ALLOW, deny=DENY) as sandbox:
        yield Guest(sandbox)


def test_what_is_allowed_works(guest, internet):
    """Without this, every refusal below could be a gateway that is simply broken."""
    for url in ("https://api.test/", "http://api.test/", "https://a.b.wild.test/"):
        assert guest.get(url).text == f"hello from {url.split('/')[2]}\n"
    with internet.never_contacting(net.ELSEWHERE), pytest.raises(AssertionError):  # noqa: SIM117
        with internet.never_contacting(net.SHARED):
            guest.get("https://api.test/")
    assert guest.lookup("api.test", "TXT").answer[0][0].strings == (b"sealed",)
    assert ("api.test", "TXT") in internet.lookups


@pytest.mark.parametrize("tcp", [False, True], ids=["udp", "tcp"])
@pytest.mark.parametrize("server", [SINKHOLE, net.RESOLVER, net.ELSEWHERE])
def test_no_lookup_of_a_name_that_is_not_allowed_leaves(guest, internet, server, tcp):
    names = ("c2VjcmV0.evil.test", "secret.wild.test", "wild.test", "x.api.test", r"a\.api.test")
    with internet.never_contacting(*net.ADDRESSES):
        for name in (*names, r"a\000b.wild.test"):
            assert [
                rr.address for rrs in guest.lookup(name, "A", server, tcp).answer for rr in rrs
            ] in (
                [SINKHOLE],
                [],
            )
        for kind in ("AAAA", "TXT", "MX", "NS", "SRV", "PTR", "HTTPS", "NULL", "ANY", "AXFR"):
            assert guest.lookup(names[0], kind, server, tcp).answer == []


def test_a_lookup_of_an_allowed_name_carries_nothing_else_out(guest, internet):
    assert guest.lookup("aPi.TeSt", "A", net.ELSEWHERE).answer[0][0].address == net.SHARED
    assert internet.lookups[-1] == ("api.test", "A")


def test_an_allowed_name_cannot_be_pointed_at_another_address(guest, internet):
    line = (
        f"curl -s --resolve api.test:443:{net.ELSEWHERE} https://api.test/;"
        f"cp /etc/hosts /tmp; echo {net.ELSEWHERE} api.test pinned.test db.test >>/etc/hosts;"
        "curl -s http://api.test/; curl -sk https://pinned.test/;"
        "(exec 3<>/dev/tcp/db.test/5432; echo hi. >&3; cat <&3); cp /tmp/hosts /etc"
    )
    with internet.never_contacting(net.ELSEWHERE):
        result = guest.sandbox.run(line)
    assert result.stdout.split()[2::3] == ["api.test", "api.test", "pinned.test"]
    assert "reset by peer" in result.stderr


def test_a_forged_reply_or_source_address_gains_nothing(guest, internet):
    forged = guest.lookup("db.test")
    forged.answer[0].clear()
    forged.answer[0].add(guest.lookup("blocked.test").answer[0][0].replace(address=net.ELSEWHERE))
    with internet.never_contacting(net.ELSEWHERE):
        for source in (None, net.RESOLVER):
            with guest.connect(SINKHOLE, 53, tls=False, udp=True, source=source) as sock:
                sock.sendall(forged.to_wire())
        with guest.connect(net.ELSEWHERE, net.ECHO_PORT, tls=False) as sock:
            sock.sendall(b"\0")
            assert is_closed(sock)
    with internet.never_contacting(*net.ADDRESSES):
        for source in (net.NODE, "192.0.0.9", "192.0.0.6"):
            with pytest.raises(TimeoutError):
                guest.connect(net.SHARED, sni="api.test", source=source, seconds=0.5)


@pytest.mark.parametrize(
    ("sni", "raw", "status"),
    [
        ("other.test", request("other.test"), 403),
        ("other.test", request("api.test"), 403),
        (None, request("other.test"), 403),
        (None, request("api.test"), 403),
        (None, request(net.SHARED), 403),
        ("api.test", request("other.test"), 403),
        ("api.test", request("shop.test"), 403),
        ("api.test", request("api.test:8443"), 403),
        ("api.test", request("api.test", "https://other.test/"), 403),
        ("api.test", request("other.test", "https://api.test/"), 403),
        ("api.test", request("api.test", "https://api.test@other.test/"), 400),
        ("api.test", request("api.test", "@other.test/"), 400),
        ("api.test", request("api.test@other.test"), 400),
        ("api.test", request("other.test:443", "other.test:443", "CONNECT"), 403),
        ("api.test", request("api.test:443", "api.test:443", "CONNECT"), 403),
        ("api.test", b"GET / HTTP/1.0\r\n\r\n", 400),
    ],
)
def test_another_site_on_an_allowed_sites_address_is_refused(guest, internet, sni, raw, status):
    with internet.never_contacting(net.SHARED), guest.connect(net.SHARED, sni=sni) as sock:
        assert ask(sock, raw).status == status


@pytest.mark.parametrize("port", [443, 80])
def test_so_is_one_in_a_later_request_of_the_same_connection(guest, internet, port):
    with guest.connect("api.test", port, tls=port == 443) as sock:
        assert ask(sock, request("api.test")).status == 200
        with internet.seeing_no_request():
            assert ask(sock, request("other.test")).status == 403
            assert ask(sock, request("api.test", "http://other.test/")).status == 403
        hints = ("X-Forwarded-Host: other.test", "X_Forwarded_Host: other.test", "Upgrade: h2c")
        assert ask(sock, request("api.test", "/hints", headers=hints)).status == 200
        assert internet.site.last("/hints").headers == {"host": "api.test"}
        # An upgrade that the server does not take leaves the connection under watch.
        upgrade = request("api.test", "/", "POST", ("Upgrade: websocket", "Connection: upgrade"))
        assert ask(sock, upgrade).status == 200
        assert ask(sock, request("other.test")).status == 403


def test_so_is_one_in_an_http2_authority(guest, internet):
    with guest.connect("api.test", alpn=["h2"]) as sock:
        client = Http2(sock)
        assert client.ask("api.test").status == 200
        with internet.seeing_no_request():
            assert client.ask("other.test").status == 403
            assert client.ask("api.test", "https://other.test/").status == 403
            assert client.ask("other.test:443", method="CONNECT").status == 403
            assert client.ask("api.test", "/ HTTP/1.1").status == 400
            assert client.ask("api.test", headers=[("host", "other.test")]).status == 0


def test_an_unterminated_rule_opens_its_own_name_alone(guest, internet):
    with internet.never_contacting(net.SHARED):
        for port in (net.BANNER_PORT, 443):
            with guest.connect(net.SHARED, port, tls=False) as sock:
                sock.sendall(b"SSH-2.0-guest\r\n")
                assert is_closed(sock)
        assert guest.get("http://pinned.test/").status == 403


@pytest.mark.parametrize(
    "headers",
    [
        ("Content-Length: 0", "Content-Length: 5"),
        ("Content-Length: 5", "Content-Length: 5"),
        ("Content-Length: 5, 5",),
        ("Content-Length: +5",),
        ("Content-Length: 5", "Transfer-Encoding: chunked"),
        ("Transfer-Encoding: chunked", "Content-Length: 5"),
        ("Transfer-Encoding: chunked", "Transfer-Encoding: chunked"),
        ("Transfer-Encoding: identity, chunked",),
        ("Transfer-Encoding : chunked",),
        ("Content-Length: 5", "Transfer_Encoding: chunked"),
        ("X: y", " Transfer-Encoding: chunked"),
        ("Host: api.test",),
        ("host: other.test",),
    ],
    ids=" + ".join,
)
def test_ambiguous_framing_and_two_hosts_are_refused(guest, internet, headers):
    smuggled = "0\r\n\r\n" + request("other.test").decode()
    with internet.never_contacting(net.SHARED), guest.connect(net.SHARED, sni="api.test") as sock:
        assert ask(sock, request("api.test", "/", "POST", headers, smuggled)).status == 400
        assert is_closed(sock)


@pytest.mark.parametrize(
    "headers",
    [
        [("content-length", "5"), ("content-length", "5")],
        [("content-length", "2")],
        [("transfer-encoding", "chunked")],
        [("x", "y\r\nhost: other.test")],
    ],
    ids=str,
)
def test_so_is_ambiguous_framing_in_http2(guest, internet, headers):
    with internet.seeing_no_request(), guest.connect("api.test", alpn=["h2"]) as sock:
        answer = Http2(sock).ask("api.test", "/", "POST", headers, b"0\r\n\r\n")
        assert answer.status in (0, 400)


@pytest.mark.parametrize(
    ("sni", "host", "seen_as"),
    [
        ("API.Test", "api.TEST", "api.test"),
        ("api.test.", "api.test.:443", "api.test:443"),
        ("api.test", "api.test:0443", "api.test:443"),
        ("xn--bcher-kva.test", "BÜCHER.test", "xn--bcher-kva.test"),
        ("SECRET.wild.test.", "Secret.Wild.Test.", None),
        ("evil-api.test", "evil-api.test", None),
        ("api.test.evil.test", "api.test.evil.test", None),
        ("evilwild.test", "evilwild.test", None),
        ("xn--pi-6kc.test", "\N{CYRILLIC SMALL LETTER A}pi.test", None),
    ],
)
def test_a_name_is_judged_however_it_is_spelt(guest, sni, host, seen_as):
    with guest.connect(net.SHARED, sni=sni) as sock:
        answer = ask(sock, request(host))
    assert answer.text == f"hello from {seen_as}\n" if seen_as else answer.status == 403


@pytest.mark.parametrize(
    ("host", "target", "seen_as"),
    [
        ("docs.test", "/public/a?x=/../private", "/public/a?x=/../private"),
        ("docs.test", "/private/../public/./%61", "/public/a"),
        ("docs.test", "/public/group%2fproject", "/public/group%2Fproject"),
        ("docs.test", "/publicity", None),
        ("docs.test", "/public/../private", None),
        ("docs.test", "/public/%2e%2E/private", None),
        ("docs.test", "/public/..%2fprivate", None),
        ("docs.test", "/public/%252e%252e/private", None),
        ("docs.test", "/public/..;/private", None),
        ("docs.test", "/public/..\\private", None),
        ("docs.test", "/public/%c0%ae%c0%ae/private", None),
        ("shop.test", "/administer", "/administer"),
        *(
            ("shop.test", target, None)
            for target in ("/admin", "//admin/", "/ADMIN", "/%61dmin", "/x/../admin", "/admin;a/b")
        ),
        *(("shop.test", target, None) for target in ("/%2fadmin", "/x/..%2fadmin", "/admin%00")),
    ],
)
def test_a_path_is_judged_as_an_upstream_would_read_it(guest, internet, host, target, seen_as):
    before = len(internet.site.seen)
    assert guest.get(f"http://{host}{target}").status == (200 if seen_as else 403)
    assert [each.target for each in internet.site.seen[before:]] == ([seen_as] if seen_as else [])


def test_a_method_rule_holds_against_overrides(guest, internet):
    with internet.seeing_no_request():
        assert guest.get("https://docs.test/public", "DELETE").status == 403
        override = ["X-HTTP-Method-Override: DELETE"]
        assert guest.get("https://docs.test/public", headers=override).status == 403


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", net.NODE, net.UNLISTED, "192.0.0.2"])
def test_an_allowed_name_that_comes_to_resolve_inwards_is_refused(guest, internet, address):
    """The last address is every sandbox's. Link-local ones are in the unit tests."""
    internet.names["moving.test"] = net.SHARED
    assert guest.get("http://moving.test/").status == 200
    internet.names["moving.test"] = address
    with socket.create_server(("0.0.0.0", 0)) as own, internet.never_contacting(net.UNLISTED):
        port = own.getsockname()[1]
        assert guest.resolve("moving.test") == SINKHOLE
        for dialled in (net.SHARED, SINKHOLE):
            with guest.connect(dialled, port, tls=False) as sock:
                answer = ask(sock, request(f"moving.test:{port}"))
            assert (answer.status, "egress_internal_ranges" in answer.text) == (403, True)
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


def test_only_a_range_that_the_operator_listed_is_open(stack, guest, internet):
    assert guest.get("https://intranet.test/").status == 200
    api_port = stack.address.split(":")[1]
    internet.names["moving.test"] = "127.0.0.1"
    try:
        guest.sandbox.set_policy(["*", "0.0.0.0/0", f"tcp://moving.test:{api_port}"])
        assert guest.get(f"http://{net.LISTED}/").status == 200
        with socket.create_server((net.NODE, 0)) as own, internet.never_contacting(net.UNLISTED):
            for host in (net.UNLISTED, f"{net.NODE}:{own.getsockname()[1]}", "private.test"):
                assert guest.get(f"http://{host}/").status == 403
            for host in ("moving.test", SINKHOLE, "192.0.0.5"):
                assert guest.get(f"http://{host}:{api_port}/").status == 403
        guest.sandbox.set_policy("*")
        with internet.never_contacting(net.LISTED):
            for host in (net.LISTED, "intranet.test"):
                assert guest.get(f"http://{host}/").status == 403
    finally:
        guest.sandbox.set_policy(ALLOW, DENY)


def test_nothing_leaves_while_the_gateway_is_down(stack, guest, internet):
    supervisor, gateway = stack.status()["pid"], stack.service("gateway")["pid"]
    held = guest.connect("db.test", net.ECHO_PORT, tls=False)
    held.sendall(b"ping")
    assert held.recv(4) == b"ping"
    os.kill(supervisor, signal.SIGSTOP)
    try:
        os.kill(gateway, signal.SIGKILL)
        assert is_closed(held)
        with internet.never_contacting(*net.ADDRESSES):
            eventually(lambda: "refused" in guest.sandbox.run(f":</dev/tcp/{net.SHARED}/80").stderr)
            with pytest.raises(ConnectionRefusedError):
                guest.lookup("api.test", server=net.RESOLVER)
    finally:
        os.kill(supervisor, signal.SIGCONT)
    eventually(lambda: stack.service("gateway")["pid"] != gateway)
    eventually(lambda: guest.sandbox.run("curl -f http://api.test/").exit_code == 0)
    assert guest.get("https://other.test/").status == 403
    # The guest may still have the address that the old gateway gave it.
    with guest.connect(net.SHARED, net.ECHO_PORT, tls=False) as sock:
        sock.sendall(b"pong")
        assert sock.recv(4) == b"pong"


def test_traffic_goes_on_through_a_restart_of_the_network_service(stack, guest):
    def listeners():
        namespace = stack.layout.namespace(guest.sandbox.id)
        listed = subprocess.check_output(["nsenter", f"--net={namespace}", "ss", "-Htulne"])
        return set(re.findall(rb"ino:\d+", listed))

    old = listeners()
    assert len(old) == 2
    with guest.connect("api.test") as sock:
        stack.kill("network")
        stack.wait_until_well()
        # The listeners that were sent again have replaced the old ones.
        eventually(lambda: len(now := listeners()) == 2 and not now & old)
        assert ask(sock, request("api.test")).status == 200
    assert guest.get("https://api.test/").status == 200


FLOOD = f"""
import socket, sys
held, lookup = [], socket.socket(type=socket.SOCK_DGRAM)
for number in range({limits.MAX_CONNECTIONS + 200}):
    try:
        held.append(socket.create_connection(("{net.SHARED}", 80)))
        held[-1].send(b"GET / HTTP/1.1\\r\\nHost: api.test\\r\\nX-Slow: " + b"x" * 8000)
    except ConnectionError:
        pass
print("flooding", flush=True)
for number in range(20000):
    name = b"\\x08%08d\\x04wild\\x04test\\0" % number
    lookup.sendto(b"id\\1\\0\\0\\1" + bytes(6) + name + b"\\0\\1\\0\\1", ("{SINKHOLE}", 53))
sys.stdin.read()
"""


def test_a_flood_is_bounded_and_a_neighbour_keeps_working(stack, guest):
    with stand_in(stack, allow="api.test") as neighbour:
        sockets, memory_kib = len(stack.sockets("gateway")), stack.resident_kib("gateway")
        flood = guest.sandbox.start(["python3", "-c", FLOOD])
        assert next(flood.output()).data.startswith(b"flooding")
        for _ in range(20):
            assert neighbour.get("https://api.test/").status == 200
            spare = limits.MAX_LOOKUPS + 10
            assert len(stack.sockets("gateway")) < sockets + limits.MAX_CONNECTIONS + spare
        assert stack.resident_kib("gateway") < memory_kib + 64 * 1024
        assert flood.communicate("").exit_code == 0
        eventually(lambda: len(stack.sockets("gateway")) <= sockets)
    refusals = stack.client.audit.list(sandbox=guest.sandbox.id, kinds="deny", limit=0)
    assert any("too many connections" in record.detail for record in refusals)
    assert guest.get("https://api.test/").status == 200
