"""E2B's network options: what a sandbox can reach, and who can reach it."""

import json
import socket
import ssl
from pathlib import Path

import e2b
import httpx
import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret
from websockets.sync.client import connect

from tests.support import guest_servers
from tests.support.guest_servers import SPEAKS_FIRST, WEB
from tests.support.internet import ELSEWHERE, LISTED, SHARED, UNLISTED
from tests.support.search import holds
from tests.support.waiting import eventually

VALUE = "a-value-that-stays-outside"
TLS_PORT = 8443
TLS_SERVER = f"""
import http.server, ssl
server = http.server.HTTPServer(("", {TLS_PORT}), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("chain.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print("ready", flush=True)
server.serve_forever()
"""

pytestmark = pytest.mark.usefixtures("e2b_env")


def reached(box, *hosts):
    """Those of them that answer. Their certificates are the sealed world's own."""
    urls = " ".join(host if "/" in host else f"https://{host}" for host in hosts)
    line = f"for u in {urls}; do curl -skf -m 60 -o /dev/null $u && echo ${{u#https://}}; done; :"
    return box.commands.run(line, timeout=300).stdout.split()


def serve(box, program):
    box.files.write("server.py", program)
    box.commands.run("python -u server.py >log & until grep -q ready log; do sleep 0.2; done")


@pytest.fixture
def http(stack):
    with httpx.Client(base_url=f"http://{stack.e2b_address}", timeout=60) as http:
        yield http


def test_the_internet_is_open_the_inside_is_not_and_updates_are_live(internet):
    with Sandbox.create() as box:
        with internet.never_contacting(LISTED, UNLISTED):
            assert reached(box, "api.test", "intranet.test", UNLISTED) == ["api.test"]
        box.update_network({"deny_out": ["11.0.0.0/24"], "allow_out": [ELSEWHERE]})
        assert reached(box, "api.test", "elsewhere.test") == ["elsewhere.test"]
        box.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["*.api.test", UNLISTED]})
        with internet.never_contacting(UNLISTED):
            found = reached(box, "a.api.test", "http://a.api.test", "api.test", SHARED, UNLISTED)
        assert found == ["a.api.test", "http://a.api.test"]
        assert box.get_info().network["allow_out"] == ["*.api.test", UNLISTED]
        box.update_network({"allow_internet_access": False})
        with internet.seeing_no_request():
            assert reached(box, "a.api.test", f"http://{SHARED}") == []
        assert box.get_info().allow_internet_access is False


def test_a_rule_sets_headers_with_a_secret_that_never_enters(stack, internet):
    secret = Secret.create("forge", VALUE, metadata={"team": "a"})
    with pytest.raises(e2b.SecretException, match="409"):
        Secret.create("forge", "another")
    headers = {"Authorization": f"Bearer {Secret.fill('forge')}", "X-Plain": "set"}
    rules = {"api.test": [{"transform": {"headers": headers}}]}
    with Sandbox.create(network={"rules": rules}) as box:
        said = box.commands.run("curl -fsS -H 'X-Plain: own' https://api.test/echo?1").stdout
        seen = internet.site.last("/echo?1").headers
        assert (seen["authorization"], seen["x-plain"]) == (f"Bearer {VALUE}", "set")
        assert json.loads(said)["x-plain"] == "set"
        assert VALUE not in said
        assert not holds(stack.layout.live(box.sandbox_id) / "memory", VALUE)
        assert reached(box, "https://other.test/echo?2")
        assert "authorization" not in internet.site.last("/echo?2").headers

        updated = Secret.update(secret.secret_id, "the-next-value")
        assert (updated.version, updated.metadata) == (2, {"team": "a"})

        def sent():
            box.commands.run("curl -fsS https://api.test/echo?3")
            return internet.site.last("/echo?3").headers.get("authorization")

        box.update_network({"rules": rules, "deny_out": [ALL_TRAFFIC], "allow_out": ["*.test"]})
        eventually(lambda: sent() == "Bearer the-next-value")
        box.update_network({"rules": rules, "deny_out": [ALL_TRAFFIC]})
        assert reached(box, "api.test") == []
        assert "forge" in [each.name for each in Secret.list().next_items()]
        assert [Secret.destroy("forge"), Secret.destroy("forge")] == [True, False]
        box.update_network({})
        with pytest.raises(e2b.SandboxException, match="forge"):
            box.update_network({"rules": rules})


def test_a_public_port_carries_requests_streams_and_websockets(stack, http, e2b_env):
    with Sandbox.create() as box:
        serve(box, Path(guest_servers.__file__).read_text())
        http.headers["Host"] = host = box.get_host(WEB)
        keys = {"X-API-Key": e2b_env["E2B_API_KEY"], "X-Other": box._envd_access_token}
        reply = http.post("/a%2Fb//c?d=%20", content=bytes(1 << 20), headers=keys | {"X-Own": "1"})
        seen = reply.json()
        assert (seen["target"], seen["size"]) == ("/a%2Fb//c?d=%20", 1 << 20)
        assert (seen["headers"]["host"], seen["headers"]["x-own"]) == (host, "1")
        assert not any(key in reply.text for key in keys.values())
        assert len(reply.headers.get_list("set-cookie")) == 2
        assert http.post("/mirror", content=iter([b"one", b"two"])).text == "onetwo"
        with http.stream("GET", "/events") as events:
            assert next(events.iter_lines()) == "data: first"
        eventually(lambda: "viewer left" in box.files.read("log"))
        with pytest.raises(httpx.TransportError):
            http.get("/half")

        address, _, port = stack.e2b_address.partition(":")
        with connect(f"ws://{host}/", sock=socket.create_connection((address, port))) as ws:
            ws.send("there and back")
            assert ws.recv() == "there and back"
        assert ws.close_code == 1000

        for port, words in ((SPEAKS_FIRST, "no valid answer"), (9, "port is not open")):
            reply = http.get("/", headers={"Host": box.get_host(port)})
            assert (reply.status_code, words in reply.json()["message"]) == (502, True)
    assert "was not found" in http.get("/").json()["message"]


@pytest.mark.long
def test_a_private_port_needs_its_own_token_and_has_the_options_asked_for(stack, http, internet):
    network = {
        "allow_public_traffic": False,
        "mask_request_host": "inside:${PORT}",
        "https_ports": [TLS_PORT],
    }
    hidden = network | {"expose_localhost_ports": False}
    with Sandbox.create(network=network) as box, Sandbox.create(network=hidden) as other:
        other.files.write("chain.pem", "".join(internet.authority.sign("anything.test")))
        serve(other, TLS_SERVER)
        for each in (box, other):
            serve(each, Path(guest_servers.__file__).read_text())

        def visit(sandbox, port, token):
            headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
            return http.get("/log", headers=headers | {"e2b-traffic-access-token": token})

        own, others = box.traffic_access_token, other.traffic_access_token
        assert [visit(box, WEB, token).status_code for token in ("", others)] == [403, 403]
        assert visit(box, WEB, own).json()["headers"]["host"] == f"inside:{WEB}"
        assert own not in visit(box, WEB, own).text
        assert visit(box, 49983, own).status_code == 501
        assert http.get("/health", headers={"X-Access-Token": own}).status_code == 401
        assert visit(other, WEB, others).status_code == 502
        assert visit(other, TLS_PORT, others).text == "ready\n"

        host, trusting = box.get_host(WEB), ssl.create_default_context(cafile=internet.ca_file)
        with httpx.Client(verify=trusting) as secure:
            reply = secure.get(
                f"https://{stack.env['SKERRY_E2B_TLS_LISTEN']}/",
                headers={"Host": host, "e2b-traffic-access-token": own},
                extensions={"sni_hostname": host.partition(":")[0]},
            )
        assert reply.json()["headers"]["x-forwarded-proto"] == "https"
