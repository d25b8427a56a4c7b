"""The audit log, and policies as the API takes them."""

import json
import signal
from datetime import UTC, datetime, timedelta

import dns.name
import pytest

from skerry import errors
from skerry.v1.audit_pb2 import AuditRecord
from skerry_store import audit
from skerry_store.database import open_database
from tests.support.clients import Http2, ask, request, stand_in
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def client(stack):
    with stand_in(stack, name="audited", allow="*.test", deny="shop.test/admin") as client:
        yield client


def test_every_decision_and_change_is_recorded_and_outlasts_the_sandbox(stack):
    began, secrets = datetime.now(UTC), stack.client.secrets
    secrets.set("audited", "the-value", hosts="POST api.test")
    with stand_in(stack, allow="api.test", deny="api.test/admin", secrets="audited") as client:
        with client.connect("api.test") as sock:
            body = ("Content-Length: 8",), "the-body"
            ask(sock, request("api.test", "/digest?the-query", "POST", *body))
            for _ in range(5):
                ask(sock, request("api.test", "/admin"))
        client.sandbox.set_policy()
        secrets.delete("audited")
    id, records = client.sandbox.id, stack.client.audit.list(since=began)
    records = [record for record in records if record.kind != "call"]
    assert all(began <= record.time <= datetime.now(UTC) for record in records)
    assert sum(record.count for record in records if record.kind == "deny") == 5
    story = [
        (
            each.kind,
            each.sandbox,
            each.method,
            each.host,
            each.port,
            each.path,
            each.rule,
            each.secret,
        )
        for each in sorted(records, key=lambda record: record.time)
    ]
    assert list(dict.fromkeys(story)) == [
        ("secret_set", "", "", "", 0, "", "POST api.test", "audited"),
        ("allow", id, "A", "api.test", 0, "", "api.test", ""),
        ("secret_use", id, "POST", "api.test", 443, "/digest", "POST api.test", "audited"),
        ("allow", id, "POST", "api.test", 443, "/digest", "api.test", ""),
        ("deny", id, "GET", "api.test", 443, "/admin", "api.test/admin", ""),
        ("policy_set", id, "", "", 0, "", "", ""),
        ("secret_delete", "", "", "", 0, "", "", "audited"),
    ]
    assert {each.key for each in records} == {
        "",
        stack.sql("SELECT id FROM api_keys ORDER BY create_time LIMIT 1"),
    }
    assert "the-" not in repr(records)
    listed = json.loads(stack.ok("audit", id, "--secret", "Audited", "--since", "1h", "--json"))
    assert [record["kind"] for record in listed] == ["secret_use"]


def test_a_guests_text_cannot_forge_a_line_or_drive_the_terminal(stack, client):
    forgery = b"\x1b[2J\n2026 allow rule=x\x9b"
    client.lookup(dns.name.Name([forgery, b"example", b""]))
    with client.connect("api.test", alpn=["h2"]) as sock:
        assert Http2(sock).ask("api.test", b"/\x1b[2J rule=x\x9b\xe2\x80\xae").status == 400
    with client.connect("api.test") as sock:
        assert ask(sock, request("api.test", "https://me:hunter2@api.test/?hunter2")).status == 400
    eventually(lambda: len(stack.client.audit.list(sandbox="audited", kinds="deny")) == 3)
    lines = stack.ok("audit", "audited", "--kind", "deny").split("\n")[:-1]
    assert len(lines) == 3
    for line in lines:
        assert (line.isascii(), line.isprintable()) == (True, True)
        assert (" rule=" in line, "hunter2" in line) == (False, False)


def test_following_misses_nothing_and_repeats_nothing_when_the_api_restarts(stack, client):
    client.get("http://follow.test/0")
    with stack.spawn("audit", "-f", "--json", "--host", "FOLLOW.test.", "-k", "allow") as follower:
        records = (json.loads(line) for line in follower.stdout)
        paths = (record["path"] for record in records if record["path"])
        for number in range(3):
            assert next(paths) == f"/{number}"
            if number == 1:
                stack.kill("api")
            client.get(f"http://follow.test/{number + 1}")
        assert next(paths) == "/3"
        follower.send_signal(signal.SIGINT)
        assert (follower.wait(), follower.stderr.read()) == (0, b"")


def test_pages_are_whole_and_old_records_expire(stack, client):
    with client.connect("paged.test") as sock:
        for number in range(250):
            ask(sock, request("paged.test", f"/{number}"))
    log, expected = stack.client.audit, [f"/{number}" for number in range(250)]
    eventually(lambda: [each.path for each in log.list(host="paged.test", limit=0)][1:] == expected)
    assert [each.path for each in log.list(host="paged.test", limit=2)] == expected[-2:]
    assert log.list(since=datetime.now(UTC) + timedelta(hours=1)) == []
    stack.sql("UPDATE audit_records SET store_time = now() - interval '31 days' WHERE path <> '/7'")
    stack.kill("credential")
    eventually(lambda: [each.path for each in log.list(host="paged.test")] == ["/7"])
    stack.wait_until_well()


async def test_a_cap_pushes_out_only_a_sandboxs_oldest_of_the_same_kind(stack, client):
    id, log = client.sandbox.id, stack.client.audit
    client.sandbox.resume()
    calls = eventually(lambda: log.list(sandbox=id, kinds="call"))
    for number in range(3):
        client.lookup(f"{number}.capped.example")
    eventually(lambda: log.list(host="2.capped.example"))
    allowed = log.list(sandbox=id, kinds="allow")
    async with open_database(stack.database_url) as database:
        await audit.trim(database, id, AuditRecord.KIND_DENY, kept=2)
    assert [each.host[0] for each in log.list(sandbox=id, kinds="deny")] == ["1", "2"]
    assert log.list(sandbox=id, kinds="allow") == allowed != []
    assert log.list(sandbox=id, kinds="call")[0] == calls[0]


def test_rules_come_back_in_one_spelling(stack, client):
    rules = (
        " HTTPS://Api.Test/ ,b.test:8443, get head C.test./a/../b/* ",
        "@Forge",
        "api.test:443",
    )
    shown = stack.json(
        "policy", "audited", *(f"--allow={rule}" for rule in rules), "--deny", "https://x.test"
    )
    assert shown == {
        "allow": [
            "api.test:443",
            "b.test:8443",
            "GET,HEAD c.test/b",
            "git.test",
            "GET files.test/releases",
        ],
        "deny": ["x.test"],
    }
    assert stack.json("get", "audited")["allow"] == shown["allow"]
    assert stack.ok("policy", "audited", "--close") == ""


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("create --allow api.test,api..test", "the rule 'api..test' is wrong"),
        ("create --deny api.test:0", "the rule 'api.test:0' is wrong"),
        ("create --allow @nope", "choose from @forge"),
        ("create --secret nope", "secret nope does not exist"),
        ("policy audited --allow *api.test", "a wildcard is a whole first label"),
        ("policy audited --deny api.test", "give --allow beside --deny"),
        ("policy nobody --close", "does not exist"),
        ("audit nobody", "does not exist"),
        ("audit --kind refused", "choose from allow, deny"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(stack, client, arguments, complaint):
    before = stack.ok("ls", "--json")
    assert complaint in stack.complaint(*arguments.split())
    assert stack.ok("ls", "--json") == before


def test_a_policy_that_could_not_be_applied_is_applied_when_the_node_is_back(stack, client):
    """The sandbox's row is changed as if the API had died just after recording the change."""
    stack.sql(
        "UPDATE sandboxes SET allow = '{late.test}', egress_version = egress_version + 1"
        f" WHERE id = '{client.sandbox.id}'"
    )
    eventually(lambda: client.get("http://late.test/").status == 200)
    with pytest.raises(errors.InvalidArgumentError, match="more than 256 rules"):
        client.sandbox.set_policy(f"{number}.test" for number in range(10_000))
