"""Reaching a sandbox's servers: by a forwarded port, and by a preview link."""

import asyncio
import http.client
import json
import queue
import random
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from skerry import errors
from skerry.v1 import preview_pb2, preview_pb2_grpc
from skerry_common.settings import split_address
from tests.support import guest_servers
from tests.support.guest_servers import ECHO, FLOOD, SPEAKS_FIRST, WEB
from tests.support.waiting import eventually

NOBODY = 8009


@pytest.fixture(scope="module", autouse=True)
def servers(sandbox):
    source = Path(guest_servers.__file__).read_text()
    process = sandbox.start(["python3", "-c", source], detached=True)
    assert next(process.output()).data == b"ready\n"
    return process


@pytest.fixture(scope="module")
def link(sandbox):
    return sandbox.ports.preview(WEB)


@pytest.fixture
def visit(stack):
    """Asks as a browser does, which takes every name under localhost for this machine."""
    with closing(http.client.HTTPConnection(stack.preview_address, timeout=60)) as connection:

        def visit(url, method="GET", body=None, **headers):
            parts = urlsplit(url)
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            target = url.removeprefix(f"http://{parts.netloc}") or "/"
            connection.request(method, target, body, {"Host": parts.netloc, **named})
            response = connection.getresponse()
            response.body = response.read()
            return response

        yield visit


def says(process, text):
    assert any(text in piece.data for piece in process.output())


def dial(address):
    return socket.create_connection(split_address(address), timeout=60)


def ask(stack, link, head):
    sock = dial(stack.preview_address)
    sock.sendall(f"{head}\r\nHost: any\r\nSkerry-Preview-Token: {link.token}\r\n\r\n".encode())
    return sock


def hear(sock, text):
    heard = b""
    while text not in heard:
        data = sock.recv(65536)
        assert data, heard
        heard += data


async def test_megabytes_pass_both_ways_to_ipv6_and_the_answer_follows_a_half_close(stack, sandbox):
    async def converse(forward, data):
        reader, writer = await asyncio.open_connection(forward.host, forward.port)
        with closing(writer):
            writer.write(data)
            writer.write_eof()
            assert await reader.read() == b"%b%d" % (data, len(data))

    async with stack.async_client() as client:
        ports = (await client.get(sandbox.id)).ports
        async with await ports.forward(ECHO) as forward:
            sizes = (3 << 20, *range(10))
            await asyncio.gather(*(converse(forward, random.Random(n).randbytes(n)) for n in sizes))


def test_a_server_that_has_closed_its_side_still_hears(sandbox, servers):
    with sandbox.ports.forward(SPEAKS_FIRST) as forward, dial(forward.address) as sock:
        assert sock.makefile("rb").read() == b"not HTTP\r\n\r\n"
        sock.sendall(b"reply")
        says(servers, b"heard reply")


def test_a_stalled_reader_holds_the_server_back(stack, sandbox, servers):
    before = {name: stack.resident_kib(name) for name in ("api", "dataplane")}
    with sandbox.ports.forward(FLOOD) as forward, dial(forward.address):
        says(servers, b"held back")
        for name, kib in before.items():
            assert stack.resident_kib(name) - kib < 32 << 10


def test_a_failed_connection_is_reset_and_explained(stack, sandbox):
    failures = queue.Queue()

    def reason_for_reset(sock):
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
        return failures.get(timeout=60).reason

    with sandbox.ports.forward(NOBODY, on_error=failures.put) as forward:
        with dial(forward.address) as sock:
            assert reason_for_reset(sock) == "PORT_CLOSED"
        with pytest.raises(errors.FailedPreconditionError, match="already in use"):
            sandbox.ports.forward(WEB, local_port=forward.port)
    with pytest.raises(ConnectionRefusedError):
        dial(forward.address)
    with (
        sandbox.ports.forward(ECHO, on_error=failures.put) as forward,
        dial(forward.address) as sock,
    ):
        sock.sendall(b"x")
        hear(sock, b"x")
        stack.client.checkpoints.delete(sandbox.checkpoint())
        assert reason_for_reset(sock) == "CONNECTION_RESET"


def test_from_the_command_line(stack, sandbox):
    def curl(url):
        command = ["curl", "--silent", "--fail", "--noproxy", "*", url]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    with stack.spawn("port-forward", sandbox.id, f":{WEB}") as forwarding:
        try:
            address = forwarding.stdout.readline().split()[0].decode()
            assert curl(f"http://{address}/page")["target"] == "/page"
        finally:
            forwarding.send_signal(signal.SIGINT)
        assert (forwarding.stderr.read(), forwarding.wait()) == (b"", 0)
    url = stack.ok("preview", sandbox.id, str(WEB), "--ttl", "5m").strip()
    assert curl(url)["target"] == "/"
    id = urlsplit(url).hostname.partition(".")[0]
    assert id in stack.ok("preview", sandbox.id)
    stack.ok("preview", sandbox.id, "--revoke", id)
    assert id not in [each.id for each in sandbox.ports.previews()]


def test_a_browser_trades_the_token_for_a_cookie_and_the_guest_sees_neither(stack, link, visit):
    welcome = visit(f"{link.url}&page=2", Accept="text/html")
    assert (welcome.status, welcome.headers["Location"]) == (303, f"{link.origin}/?page=2")
    cookie, *attributes = welcome.headers["Set-Cookie"].split("; ")
    assert "HttpOnly" in attributes
    key = stack.credentials[1]
    page = visit(
        f"{link.origin}/?page=2",
        Cookie=f"a=1; {cookie}; b=2",
        Referer=link.url,
        Authorization=f"Bearer {key}",
    )
    seen = json.loads(page.body)
    assert (seen["target"], seen["headers"]["cookie"]) == ("/?page=2", "a=1; b=2")
    assert f"http://{seen['headers']['host']}/" == seen["headers"]["referer"]
    assert link.token.encode() not in page.body
    assert key.encode() not in page.body
    assert page.headers.get_all("Set-Cookie") == ["own=1; Path=/"]
    upload = visit(link.origin, "POST", bytes(1 << 20), Cookie=cookie, Origin=link.origin)
    assert json.loads(upload.body)["size"] == 1 << 20
    assert link.token not in stack.sql("SELECT * FROM previews")


def test_a_link_opens_its_own_origin_and_no_other(sandbox, link, visit):
    other, cookie = sandbox.ports.preview(WEB), f"skerry_preview={link.token}"
    assert other.origin != link.origin
    assert visit(link.origin).status == 401
    assert visit(link.url[:-8] + "0" * 8).status == 403
    assert visit(link.url.replace(link.origin, other.origin)).status == 403
    assert visit(other.origin, Cookie=cookie).status == 403
    assert visit(link.origin, "POST", b"", Cookie=cookie, Origin=other.origin).status == 403


def test_bodies_and_events_stream_and_a_cut_answer_is_seen_as_cut(stack, link, servers, visit):
    with ask(stack, link, "POST /mirror HTTP/1.1\r\nTransfer-Encoding: chunked") as sock:
        for word in (b"ping", b"pong"):
            sock.sendall(b"4\r\n%b\r\n" % word)
            hear(sock, word)
        sock.sendall(b"0\r\n\r\n")
        hear(sock, b"0\r\n\r\n")
    with ask(stack, link, "GET /events HTTP/1.1") as sock:
        hear(sock, b"data: first")
    says(servers, b"viewer left")
    with pytest.raises(ConnectionResetError):
        visit(link.url.replace("/?", "/half?"))


def test_a_websocket_lasts_until_its_link_is_revoked(stack, sandbox):
    link = sandbox.ports.preview(WEB)
    cookie = {"Cookie": f"skerry_preview={link.token}"}
    with connect(
        link.origin.replace("http", "ws", 1),
        sock=dial(stack.preview_address),
        origin=link.origin,
        additional_headers=cookie,
    ) as websocket:
        websocket.send("hello")
        assert websocket.recv(60) == "hello"
        sandbox.ports.revoke(link)
        with pytest.raises(ConnectionClosedError):
            websocket.recv(60)


def test_a_link_expires(sandbox, visit):
    link = sandbox.ports.preview(WEB, ttl=1)
    eventually(lambda: b"expired" in visit(link.url).body)
    assert link.id not in [each.id for each in sandbox.ports.previews()]


def test_a_visitor_is_told_what_is_wrong(stack, sandbox, link, visit):
    for port, cause in ((NOBODY, b"nothing is listening"), (SPEAKS_FIRST, b"no valid HTTP")):
        response = visit(sandbox.ports.preview(port).url)
        assert (response.status, cause in response.body) == (502, True), response.body
    for head, status in (
        ("nonsense", b"400"),
        ("POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked", b"400"),
        (f"GET /{'x' * 300_000} HTTP/1.1", b"431"),
    ):
        with ask(stack, link, head) as sock:
            assert sock.recv(12).split()[1] == status
    with pytest.raises(errors.InvalidArgumentError, match="65535"):
        sandbox.ports.preview(65_536)
    with pytest.raises(errors.NotFoundError, match="no preview"):
        sandbox.ports.revoke("prv-absent")


def test_a_repeated_create_gives_the_same_link(stack, sandbox):
    request = preview_pb2.CreatePreviewRequest(
        preview={"sandbox": sandbox.id, "port": WEB}, request_id="once"
    )
    with stack.channel() as channel:
        create = preview_pb2_grpc.PreviewServiceStub(channel).CreatePreview
        assert create(request, metadata=stack.metadata) == create(request, metadata=stack.metadata)


def test_a_link_outlasts_the_api_wakes_its_sandbox_and_ends_with_it(stack, sandbox, link, visit):
    sandbox.suspend()
    stack.kill("api")
    stack.wait_until_well()
    assert visit(link.url).status == 200
    sandbox.delete()
    assert visit(link.url).status == 403
