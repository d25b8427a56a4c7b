"""Organisations, projects and keys, on a control side with no node."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from skerry import Client, Rules, errors
from skerry._transport import BlockingTransport, drive
from skerry.config import Connection
from skerry.v1 import key_pb2
from skerry_store import usage
from skerry_store.database import connect, open_database
from tests.support.stack import Stack
from tests.support.tenants import Tenant, another_api, refused
from tests.support.waiting import eventually
from tests.support.web import Web


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("tenants")).running("--no-node") as stack:
        yield stack


@pytest.fixture(scope="module")
def replica(stack, tmp_path_factory):
    with another_api(stack, tmp_path_factory.mktemp("replica")) as found:
        yield found


def outcome(work, *arguments, **options):
    try:
        work(*arguments, **options)
    except errors.SkerryError as error:
        return error.reason
    return "OK"


def test_an_operator_sets_a_team_up_and_takes_it_down_on_the_command_line(stack):
    stack.ok("org", "create", "acme")
    limits = (
        "--storage",
        "1G",
        "--vcpus",
        "4",
        "--ceiling",
        "*.Example.com",
        "--internal",
        "10.1.0.0/16",
    )
    id = stack.ok("project", "create", "acme/web", *limits).strip()
    secret = stack.ok("key", "create", "ada", "-p", "acme/web", "--role", "admin", "--ttl", "90d")
    ada = {"env": {"SKERRY_URL": stack.credentials[0], "SKERRY_API_KEY": secret.strip()}}
    stack.ok("volume", "create", "data", "--size", "256M", **ada)
    shown = stack.ok("project", "set", "web", "--default", "api.example.com", **ada)
    for words in ("acme/web", "256 MiB of 1 GiB", "0 of 4", "*.example.com", "10.1.0.0/16"):
        assert words in shown
    (key,) = json.loads(stack.ok("key", "ls", "--json", **ada))
    assert (key["name"], key["role"], "secret" in key) == ("ada", "admin", False)
    assert (
        stack.sql(f"SELECT count(*) FROM api_keys k WHERE k::text LIKE '%{secret[4:-1]}%'") == "0"
    )
    assert "role operator" in stack.complaint(
        "project", "set", "web", "--vcpus", "unlimited", **ada
    )
    assert "still has volumes (1)" in stack.complaint("project", "rm", id)
    stack.ok("volume", "rm", "data", **ada)
    stack.ok("project", "rm", "acme/web")
    assert "was revoked" in stack.complaint("ls", **ada)
    stack.ok("org", "rm", "acme")
    (left,) = stack.json("usage", "--since", "1h", "--project", id)
    assert (left["project"], left["storage_gib_hours"] > 0) == ("acme/web", True)
    assert stack.client.audit.list(project=id, key=key["id"])[0].method == "CreateVolume"
    assert stack.client.organisations.create("acme").name == "acme"


def test_bad_input_is_named_and_changes_nothing(stack):
    tenant, operator = Tenant(stack, vcpus=1), stack.client
    before, pasted = operator.projects.list(), operator.keys.create().secret
    for complaint, attempt in {
        "already named": lambda: operator.projects.create(tenant.name),
        "stands for the caller's own": lambda: operator.organisations.create("current"),
        "name cannot be": lambda: operator.projects.create("a b"),
        "does not exist": lambda: operator.projects.create("nobody\0/web"),
        "quota.vcpus cannot be -1": lambda: operator.projects.create("web", vcpus=-1),
        "requests_per_second cannot be 0": lambda: tenant.limit(vcpus=2, requests_per_second=0),
        "no bits set": lambda: tenant.limit(internal_ranges="10.0.0.1/8"),
        "has no 'cpus'": lambda: tenant.limit(cpus=1),
        "nothing to change": lambda: tenant.limit(),
        "project is empty": lambda: operator.projects.delete(""),
        "still has the project": lambda: operator.organisations.delete(tenant.organisation.id),
        "role cannot be": lambda: operator.keys.create(role="root"),
        "named by its id": lambda: operator.keys.revoke(pasted),
        "end before its start": lambda: operator.projects.usage(
            until=datetime(2001, 1, 1, tzinfo=UTC)
        ),
    }.items():
        with pytest.raises(errors.SkerryError, match=complaint):
            attempt()
    assert operator.projects.list() == before
    eventually(lambda: any(each.outcome == "MALFORMED_ID" for each in operator.audit.list()))
    assert pasted not in repr(operator.audit.list())


def test_an_update_over_http_changes_what_it_gives_and_clears_what_its_mask_lists(stack):
    tenant, web = Tenant(stack, vcpus=1, egress_ceiling=Rules()), Web(stack)
    path = f"/v1/projects/{quote(tenant.name, safe='')}"
    changed = web.ok("PATCH", path, {"quota": {"memory_mib": 0}})
    assert (changed["quota"], "egress_ceiling" in changed) == (
        {"vcpus": "1", "memory_mib": "0"},
        True,
    )
    cleared = web.ok("PATCH", f"{path}?update_mask=quota.memory_mib,egress_ceiling", {})
    assert (cleared["quota"], "egress_ceiling" in cleared) == ({"vcpus": "1"}, False)


def test_listings_come_whole_a_page_at_a_time(stack):
    for _ in range(2):
        Tenant(stack).key()
    web = Web(stack)
    for name in ("organisations", "projects", "keys", "usage"):
        pages = [web.ok("GET", f"/v1/{name}?page_size=2")]
        while token := pages[-1]["next_page_token"]:
            pages.append(web.ok("GET", f"/v1/{name}?page_size=2&page_token={token}"))
        assert len(pages) > 1
        assert [item for page in pages for item in page[name]] == web.ok("GET", f"/v1/{name}")[name]


def test_an_admin_looks_after_its_organisation_and_no_key_makes_a_greater_one(stack):
    tenant = Tenant(stack)
    sibling, admin = Tenant(stack, tenant.organisation.name), tenant.client("admin", ttl=3600)
    assert {each.id for each in admin.projects.list()} == {tenant.id, sibling.id}
    assert [each.id for each in tenant.member.projects.list()] == [tenant.id]
    heir = admin.keys.create(project=sibling.name, role="admin")
    assert (heir.creator, heir.expire_time) == (admin.keys.get().id, admin.keys.get().expire_time)
    with refused("TTL_TOO_LONG"):
        admin.keys.create(ttl=7200)
    with refused("ROLE_TOO_WEAK"):
        admin.keys.create(role="operator")
    with refused("ROLE_TOO_WEAK"):
        admin.keys.revoke(stack.client.keys.create(project=tenant.id, role="operator", ttl=60).id)

    admin.secrets.set("shared", "the-value", hosts="api.test", scope="organisation")
    with refused("ROLE_TOO_WEAK"):
        sibling.member.secrets.set("shared", "another", scope="organisation")
    with refused("ROLE_TOO_WEAK"):
        sibling.member.secrets.delete("shared", scope="organisation")
    assert [each.version for each in sibling.member.secrets.list()] == [1]


def test_a_repeated_create_makes_one_key_and_shows_it_once(stack):
    transport = BlockingTransport(Connection(*stack.credentials))
    request = key_pb2.CreateKeyRequest(request_id="once")
    first, second = (drive(transport.call("CreateKey", request)) for _ in range(2))
    assert (second.id, second.secret) == (first.id, "")
    assert Client(stack.address, first.secret).keys.get().id == first.id


def test_a_stream_on_any_replica_ends_with_its_key(stack, replica):
    tenant = Tenant(stack)
    lasting, brief = (stack.client.keys.create(project=tenant.id, ttl=3600) for _ in range(2))
    streams = [Client(replica[0], key.secret).audit.follow() for key in (lasting, brief)]
    assert [next(stream).method for stream in streams] == ["CreateProject"] * 2
    stack.client.keys.revoke(lasting.id)
    stack.sql(f"UPDATE api_keys SET expire_time = now() WHERE id = '{brief.id}'")
    for stream, reason in zip(streams, ("API_KEY_REVOKED", "API_KEY_EXPIRED"), strict=True):
        with refused(reason):
            list(stream)
    ended = stack.client.keys.list(project=tenant.id, show_ended=True)
    assert [key.state for key in ended] == ["revoked", "expired"]
    assert stack.client.keys.list(project=tenant.id) == []


def test_a_storage_quota_holds_when_two_replicas_race(stack, replica):
    for _ in range(3):
        tenant = Tenant(stack, storage_mib=7 * 16)
        clients = [Client(address, tenant.key()) for address in (stack.address, replica[0])]
        with ThreadPoolExecutor(20) as pool:
            creates = [
                pool.submit(outcome, clients[n % 2].volumes.create, f"v{n}", size_mib=16)
                for n in range(20)
            ]
        assert sorted(each.result() for each in creates) == ["OK"] * 7 + ["QUOTA_EXCEEDED"] * 13
        assert tenant.used.storage_mib == 7 * 16


async def test_only_a_project_with_a_quota_takes_turns(stack):
    free, limited = Tenant(stack).id, Tenant(stack, sandboxes=1).id
    one, other = [await connect(stack.database_url, 10) for _ in range(2)]
    insert = "INSERT INTO volumes (id, project_id, name, size_mib) VALUES ($1, $2, $1, 16)"
    await other.execute("SET lock_timeout = '100ms'")
    async with one.transaction():
        await one.execute("SET CONSTRAINTS ALL IMMEDIATE")
        await one.executemany(insert, [("a", free), ("b", limited)])
        await other.execute(insert, "c", free)
        with pytest.raises(Exception, match="lock timeout"):
            await other.execute(insert, "d", limited)
    await one.close()
    await other.close()


def test_a_rate_is_shared_by_replicas_and_the_sdk_waits_it_out(stack, replica):
    tenant, rate = Tenant(stack, requests_per_second=5), 5
    key = tenant.key()
    transports = [
        BlockingTransport(Connection(f"http://{each}", key)) for each in (stack.address, replica[0])
    ]
    began, outcomes = time.monotonic(), []
    while outcomes.count("RATE_LIMITED") < 30:
        call = transports[len(outcomes) % 2].call("GetKey", key_pb2.GetKeyRequest())
        outcomes.append(outcome(drive, call))
        assert len(outcomes) < 1000
    assert rate <= outcomes.count("OK") <= rate * (time.monotonic() - began + 1)

    def retry_after():
        with Web(stack).open("GET", "/v1/volumes", Authorization=f"Bearer {key}") as response:
            return response.status == 429 and response.headers["Retry-After"]

    assert eventually(retry_after) == "1"
    assert [Client(stack.address, key).list() for _ in range(3)] == [[]] * 3


async def test_usage_is_the_area_under_what_was_held_before_and_after_merging(stack):
    tenant = Tenant(stack)
    tenant.member.volumes.create("long", size_mib=2048)
    tenant.member.volumes.create("short", size_mib=1024)
    tenant.member.volumes.delete("short")
    day = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=9)
    stack.sql(f"UPDATE projects SET create_time = '{day}' WHERE id = '{tenant.id}'")
    for mib, time_of_day in ((2048, "1:15"), (1024, "1:30"), (-1024, "4:45")):
        stack.sql(
            f"UPDATE usage_changes SET time = timestamptz '{day}' + '{time_of_day}'"
            f" WHERE project_id = '{tenant.id}' AND storage_mib = {mib}"
        )

    def hours():
        periods = [
            [day + timedelta(hours=h) for h in each] for each in ((0, 1), (0, 2), (2, 10), (0, 24))
        ]
        found = [tenant.member.projects.usage(since=start, until=end) for start, end in periods]
        return [each.storage_gib_hours for (each,) in found]

    expected = pytest.approx([0, 2 * 0.75 + 0.5, 2 * 8 + 2.75, 2 * 22.75 + 3.25])
    assert hours() == expected
    async with open_database(stack.database_url) as database:
        await usage.merge(database)
    assert (
        stack.sql(f"SELECT bool_and(is_merged) FROM usage_changes WHERE project_id = '{tenant.id}'")
        == "t"
    )
    assert hours() == expected


async def test_a_call_is_on_record_before_it_acts_even_if_its_api_is_killed(stack, replica):
    (address, process), tenant = replica, Tenant(stack)
    transport = BlockingTransport(Connection(f"http://{address}", tenant.key("admin")))
    blocker = await connect(stack.database_url, 10)
    with ThreadPoolExecutor(1) as pool:
        async with blocker.transaction():
            await blocker.execute("LOCK api_keys IN SHARE MODE")
            request = key_pb2.CreateKeyRequest(key={"name": "doomed"})
            call = pool.submit(outcome, drive, transport.call("CreateKey", request))
            eventually(lambda: stack.sql("SELECT 1 FROM open_calls WHERE detail LIKE '%doomed%'"))
            process.kill()
            assert call.result() == errors.UNREACHABLE
    await blocker.close()
    stack.sql(
        "UPDATE open_calls SET alive_time = now() - interval '1h' WHERE detail LIKE '%doomed%'"
    )
    (record,) = eventually(lambda: [r for r in tenant.member.audit.list() if "doomed" in r.detail])
    assert (record.method, record.outcome) == ("CreateKey", "UNKNOWN")


def test_the_last_operator_stays_and_up_replaces_a_key_that_was_revoked(stack):
    first = stack.client
    first.keys.create(role="operator", ttl=3600)
    with refused("LAST_OPERATOR"):
        first.keys.revoke("current")
    second = Tenant(stack).client("operator")
    with ThreadPoolExecutor(2) as pool:
        race = pool.map(lambda each: outcome(each.keys.revoke, "current"), (first, second))
        assert sorted(race) == ["LAST_OPERATOR", "OK"]
    if outcome(first.list) == "OK":
        Tenant(stack).key("operator")
        first.keys.revoke("current")

    stack.ok("down")
    stack.ok("up", "--detach", "--no-node")
    with refused("API_KEY_REVOKED"):
        first.list()
    renewed = stack.json("key", "get")
    assert (renewed["role"], renewed["project"]) == ("operator", "default/default")
