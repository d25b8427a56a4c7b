"""Secrets, from the setting of one to its last use. A native client stands in for the guest."""

import base64
import json
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from websockets.sync.client import connect as open_websocket

from skerry import errors
from skerry.v1 import secret_pb2, secret_pb2_grpc
from tests.support.clients import Http2, ask, begin, is_closed, request, stand_in
from tests.support.faults import immutable
from tests.support.search import holds
from tests.support.tenants import Tenant
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def _client(stack):
    with stand_in(stack, allow=["*.test", "api.test:8443"]) as client:
        yield client


@pytest.fixture
def client(stack, _client):
    yield _client
    _client.sandbox.set_secrets([])
    for secret in stack.client.secrets.list():
        stack.client.secrets.delete(secret.name, scope=secret.scope, sandbox=secret.sandbox)


@pytest.fixture
def attach(stack, client):
    def attach(name="token", value=None, hosts="api.test", **options):
        value = value or f"tok/{uuid.uuid4().hex}+"
        stack.client.secrets.set(name, value, hosts=hosts, **options)
        client.sandbox.set_secrets([*client.sandbox.refresh().secrets, name])
        return value

    return attach


@pytest.fixture
def sent(client, internet):
    """What the upstream gets in a header, or the status with which the gateway refused."""

    def sent(url="https://api.test/", method="GET", headers=(), header="authorization"):
        status = client.get(url, method, headers).status
        return internet.site.seen[-1].headers.get(header) if status == 200 else status

    return sent


def wait_for_change(sent, header):
    """A request that is using a secret is cut at the moment when its sandbox loses that one."""

    def has_changed():
        with suppress(ConnectionError):
            return sent() == header

    eventually(has_changed)


def test_a_secret_goes_only_where_it_is_bound_and_only_over_verified_tls(attach, sent, internet):
    bearer = f"Bearer {attach(hosts=['api.test', 'GET,POST shop.test/v1', 'untrusted.test'])}"
    for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "HEAD", "PROPFIND"):
        assert sent(method=method) == bearer
    assert sent("https://api.test:8443/") == sent("https://shop.test/v1/x", "POST") == bearer
    assert sent(headers=["authorization: mine", "AUTHORIZATION: too"]) == bearer
    assert sent("https://other.test/", headers=["Authorization: mine"]) == "mine"
    for url in ("http://api.test/", "https://shop.test/v2", "https://shop.test/v1/..%2fv2"):
        assert sent(url) is None
    assert sent("https://shop.test/v1", "DELETE") is None
    with internet.seeing_no_request():
        assert sent("https://untrusted.test/") == 502


def test_attaching_a_secret_does_not_allow_its_host(attach, sent):
    attach(hosts="api.example")
    assert sent("https://api.example/") == 403


def test_a_redirect_to_another_host_does_not_take_the_secret_along(attach, client, sent, internet):
    attach()
    before = len(internet.site.seen)
    answer = client.get("https://api.test/redirect?to=https://other.test/")
    assert (answer.status, len(internet.site.seen)) == (302, before + 1)
    assert sent(answer.headers["location"]) is None


@pytest.mark.parametrize("options", ["", "drip=1", "coding=gzip", "coding=deflate&drip=1"])
@pytest.mark.parametrize("header", ["Authorization: Bearer {}", "Authorization: Basic me:{}"])
def test_an_echo_is_redacted(attach, client, internet, options, header):
    value, target = attach(header=header), f"/echo?{options}"
    with client.connect("api.test", alpn=["h2"]) as sock:
        answers = [client.get(f"https://api.test{target}"), Http2(sock).ask("api.test", target)]
    scheme, credentials = internet.site.seen[-1].headers["authorization"].split()
    assert credentials in (value, base64.b64encode(f"me:{value}".encode()).decode())
    for answer in answers:
        for echo in (json.loads(answer.body)["authorization"], answer.headers["x-echo"]):
            assert echo.rstrip("=") == f"{scheme} {'*' * len(credentials.rstrip('='))}"


def test_an_answer_that_cannot_be_read_is_not_passed_on(attach, client, sent):
    value = attach()
    answer = client.get("https://api.test/echo?coding=br")
    assert (answer.status, value in repr(answer)) == (502, False)
    assert sent(headers=["Accept-Encoding: br, gzip"], header="accept-encoding") == "gzip"


def test_events_and_websockets_get_it_and_are_redacted_as_they_stream(attach, client, internet):
    value = attach()
    hidden = f"Bearer {'*' * len(value)}"
    with client.connect("api.test") as sock:
        assert (
            begin(sock, request("api.test", "/events")).readline() == f"data: {hidden}\n".encode()
        )
    sock = client.connect("api.test", tls=False)
    with open_websocket("wss://api.test/ws", sock=sock, ssl=client.context(), max_size=None) as ws:
        assert ws.recv() == f"you sent {hidden}"
        ws.send("é" * 200_000 + value)
        assert ws.recv() == "é" * 200_000 + "*" * len(value)
    assert internet.site.last("/ws").headers["authorization"] == f"Bearer {value}"


def test_rotation_and_revocation_reach_open_connections(stack, attach, client, internet):
    def used():
        assert ask(kept, request("api.test")).status == 200
        return internet.site.seen[-1].headers.get("authorization")

    first = attach()
    with client.connect("api.test") as kept, client.connect("api.test") as streaming:
        assert begin(streaming, request("api.test", "/events")).status == 200
        assert used() == f"Bearer {first}"
        stack.ok("secret", "set", "token", stdin=b"second-value")
        eventually(lambda: used() == "Bearer second-value")
        stack.ok("secret", "rm", "token")
        assert is_closed(streaming)
        assert used() is None


def test_detaching_ends_its_requests_at_once(stack, attach, client, sent):
    attach()
    with client.connect("api.test") as streaming:
        assert begin(streaming, request("api.test", "/events")).status == 200
        stack.ok("secret", "detach", client.sandbox.id, "token")
        assert (sent(), is_closed(streaming)) == (None, True)
    stack.ok("secret", "attach", client.sandbox.id, "TOKEN")
    assert sent() is not None


def test_secrets_can_be_detached_side_by_side_and_after_one_was_deleted(stack, attach, client):
    for name in "abcde":
        attach(name)
    stack.client.secrets.delete("a")
    with ThreadPoolExecutor() as pool:
        list(pool.map(client.sandbox.detach_secrets, "bcd"))
    assert client.sandbox.refresh().secrets == ["a", "e"]


def test_a_stream_that_began_before_a_value_did_never_shows_it(stack, attach, client, internet):
    with client.connect("api.test") as unredacted:
        assert begin(unredacted, request("api.test", "/events")).status == 200
        attach()
        assert is_closed(unredacted)
    sock = client.connect("api.test", tls=False)
    with open_websocket("wss://api.test/", sock=sock, ssl=client.context()) as ws:
        ws.recv()
        stack.client.secrets.set("token", "rotated-value")
        eventually(lambda: ws.send("rotated-value") or ws.recv() == "*************")
    # What the host was sent over TLS, it could show on a plain page.
    assert "rotated" not in client.get("http://api.test/echo", headers=["X: rotated-value"]).text


def test_the_narrowest_scope_wins(stack, attach, client, sent):
    secrets, id = stack.client.secrets, client.sandbox.id
    attach(value="of-the-organisation", scope="organisation")
    assert sent() == "Bearer of-the-organisation"
    secrets.set("token", "of-the-project", hosts="api.test")
    wait_for_change(sent, "Bearer of-the-project")
    secrets.set("token", "of-the-sandbox", hosts="api.test", sandbox=id, env="OWN")
    assert sent() == "Bearer of-the-sandbox"
    assert client.sandbox.run("echo $OWN").stdout == "skerry-placeholder-token\n"
    assert [each.scope for each in secrets.list()] == ["organisation", "project", "sandbox"]
    # Losing its own must not give a sandbox a wider secret that it has not attached.
    client.sandbox.set_secrets([])
    assert sent() == "Bearer of-the-sandbox"
    secrets.delete("token", sandbox=id)
    wait_for_change(sent, None)


def test_another_project_has_only_the_organisations_secrets_and_records(stack, attach):
    attach("ours")
    attach("shared", scope="organisation")
    colleague, stranger = Tenant(stack, "default").client(), Tenant(stack).client()
    assert [secret.name for secret in colleague.secrets.list()] == ["shared"]
    assert {record.secret for record in colleague.audit.list()} <= {"shared", "token", ""}
    assert {record.sandbox for record in colleague.audit.list()} == {""}
    assert stranger.secrets.list() == []
    assert {record.method for record in stranger.audit.list()} <= {"CreateProject", "CreateKey"}
    for other, name in ((colleague, "ours"), (stranger, "shared")):
        with pytest.raises(errors.NotFoundError, match=f"secret {name} does not exist"):
            other.create(secrets=name)
        with pytest.raises(errors.NotFoundError):
            other.secrets.delete(name)


def test_a_placeholder_chooses_between_two_secrets_and_has_no_power_of_its_own(attach, sent):
    first, second = attach("first"), attach("second")
    attach("third", "third-value", header="X-Api-Key: {}")
    assert sent() == f"Bearer {first}"
    assert sent(header="x-api-key") == "third-value"
    placeholder = "Bearer skerry-placeholder-second"
    assert sent(headers=[f"Authorization: {placeholder}"]) == f"Bearer {second}"
    assert sent("https://other.test/", headers=[f"Authorization: {placeholder}"]) == placeholder


def test_a_rate_answers_429_until_its_period_ends(attach, client, internet):
    attach("slow", rate=(2, 3600))
    attach("brief", hosts="shop.test", sandbox_rate=(1, 1))
    assert [client.get("https://api.test/").status for _ in range(2)] == [200, 200]
    with internet.seeing_no_request():
        answer = client.get("https://api.test/")
    assert (answer.status, 3000 < int(answer.headers["retry-after"]) <= 3600) == (429, True)
    for status in (429, 200):
        eventually(lambda status=status: client.get("https://shop.test/").status == status)


def test_a_value_is_encrypted_under_a_key_that_can_be_rotated(stack, attach, sent):
    value, key_file = attach(), stack.layout.state("credential") / "master-key.json"
    assert sent("https://api.test/?password=in-the-query") == f"Bearer {value}"
    sealed, old_keys = stack.sql("SELECT ciphertext FROM secrets"), key_file.read_text()
    stack.ok("secret", "rotate-key")
    assert stack.sql("SELECT ciphertext FROM secrets") != sealed
    (old_key,) = json.loads(old_keys)["keys"].values()
    assert old_key not in key_file.read_text()
    for service in ("credential", "gateway"):
        stack.kill(service)
        stack.wait_until_well()
    assert eventually(lambda: sent() != 503 and sent()) == f"Bearer {value}"
    assert "key_rotate" in stack.ok("audit", "-n", "0")

    stored = [
        p for p in (*stack.home.glob("services/**/*"), *stack.home.glob("logs/*")) if p.is_file()
    ]
    assert any(holds(path, "api.test") for path in stored if "postgres" in str(path))
    for text in (value, "in-the-query"):
        assert [path for path in stored if path.exists() and holds(path, text)] == []
    assert value not in stack.ok("secret", "ls", "--json")


def test_a_row_that_is_redirected_in_the_database_does_not_decrypt(stack, attach, sent):
    attach()
    stack.sql("UPDATE secrets SET hosts = '{other.test}', version = version + 1")
    wait_for_change(sent, None)
    assert sent("https://other.test/") is None


def test_a_lost_master_key_is_named_and_nothing_is_overwritten(stack, attach, sent):
    value, key_file = attach(), stack.layout.state("credential") / "master-key.json"
    kept = key_file.rename(key_file.with_name("kept"))
    try:
        stack.kill("credential")
        eventually(lambda: "does not open" in (stack.layout.logs / "credential.log").read_text())
        assert not key_file.exists()
    finally:
        kept.rename(key_file)
    stack.wait_until_well()
    eventually(lambda: sent() == f"Bearer {value}")


def test_no_secret_is_used_without_its_audit_record(stack, attach, client, sent):
    attach()
    spool = stack.layout.state("gateway") / "audit"
    eventually(lambda: not any(spool.iterdir()))
    with immutable(spool):
        assert (sent(), sent("https://other.test/")) == (503, None)
    assert sent() not in (503, None)
    eventually(lambda: stack.client.audit.list(sandbox=client.sandbox.id, kinds="records_lost"))


def test_records_outlast_a_crash_of_the_gateway_while_they_cannot_be_sent(stack, client):
    credential = stack.service("credential")["pid"]
    os.kill(credential, signal.SIGSTOP)
    try:
        assert client.get("https://spooled.example/").status == 403
        stack.kill("gateway")
    finally:
        os.kill(credential, signal.SIGCONT)
    stack.wait_until_well()
    eventually(lambda: len(stack.client.audit.list(host="spooled.example")) >= 2)
    records = stack.client.audit.list(host="spooled.example")
    assert [(each.protocol, each.count) for each in records] == [("dns", 1), ("https", 1)]


@pytest.mark.parametrize(
    "stdin",
    [
        b"the-value\n",
        b"  the-value\r\n\r\n",
        b"\xef\xbb\xbfthe-value",
        "the-value\r\n".encode("utf-16"),
    ],
    ids=["newline", "crlf", "bom", "utf-16"],
)
def test_a_value_is_read_however_it_was_saved(stack, client, sent, stdin):
    hosts = " HTTPS://Api.Test/ , other.test"
    stack.ok("secret", "set", "Token", "--host", hosts, "--sandbox", client.sandbox.id, stdin=stdin)
    assert sent() == sent("https://other.test/") == "Bearer the-value"


@pytest.mark.parametrize(
    ("arguments", "stdin", "complaint"),
    [
        ("x --host api.test", b"\n", "value is empty"),
        ("x --host api.test", b"hunter2\nhunter2", "give it as one line"),
        ("x --host api.test", b"hunter2" * 2000, "the limit is 8192"),
        ("x --host api.test", b"hunter2\xff", "not UTF-8"),
        ("x hunter2 --host api.test", b"", "on standard input"),
        ("x=hunter2 --host api.test", b"", "on standard input"),
        ("x", b"hunter2", "to create it, give its hosts"),
        ("x --env TOKEN", b"hunter2", "hosts is empty"),
        ("x --host *", b"hunter2", "must be bound to a name"),
        ("x --host http://api.test", b"hunter2", "only over TLS"),
        ("x --host https://me:hunter2@api.test", b"hunter2", "has a user or password"),
        ("x --host api.test --header Authorization:hunter2", b"hunter2", "one {} for the value"),
        ("x --host api.test --header Host:{}", b"hunter2", "header cannot be Host"),
        ("x --host api.test --env T=hunter2", b"hunter2", "variable's name alone"),
        ("x --host api.test --rate often", b"hunter2", "give a rate like"),
        ("x --host api.test --rate 0/m", b"hunter2", "rate.requests cannot be 0"),
        ("x --host api.test --scope team", b"hunter2", "choose from organisation"),
        ("x --host api.test --sandbox nobody", b"hunter2", "does not exist"),
    ],
)
def test_a_mistake_is_named_and_the_value_is_not(stack, arguments, stdin, complaint):
    line = stack.complaint("secret", "set", *arguments.split(), stdin=stdin)
    assert (complaint in line, "hunter2" in line) == (True, False), line


def test_a_secret_is_found_only_in_the_scope_that_is_named(stack, client):
    secrets = stack.client.secrets
    places = ({"scope": "organisation"}, {}, {"sandbox": client.sandbox.id})
    made = [secrets.set("scoped", "a-value", hosts="api.test", **place) for place in places]
    for place, secret in zip(places, made, strict=True):
        assert secrets.get("scoped", **place).id == secrets.get(secret.id, **place).id == secret.id
        secrets.delete("scoped", **place)
        with pytest.raises(errors.NotFoundError, match="has no secret named scoped"):
            secrets.get("scoped", **place)


def test_a_repeated_request_changes_nothing(stack, client):
    def set_(value, request_id):
        secret = secret_pb2.Secret(name="token", hosts=["api.test"])
        asked = secret_pb2.SetSecretRequest(secret=secret, value=value, request_id=request_id)
        return service.SetSecret(asked, metadata=stack.metadata).version

    with stack.channel() as channel:
        service = secret_pb2_grpc.SecretServiceStub(channel)
        assert [set_("first", "a"), set_("second", "b"), set_("first", "a")] == [1, 2, 2]
        removal = secret_pb2.DeleteSecretRequest(name="token", request_id="c")
        service.DeleteSecret(removal, metadata=stack.metadata)
        set_("third", "d")
        service.DeleteSecret(removal, metadata=stack.metadata)
    assert [secret.name for secret in stack.client.secrets.list()] == ["token"]
