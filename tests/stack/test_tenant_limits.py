"""A project's quotas, ceiling and keys, against sandboxes that really run."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest

from skerry import Client, Quota, Rules, errors
from tests.support import internet as net
from tests.support.clients import SINKHOLE, ask, request, stand_in
from tests.support.tenants import Tenant, another_api, refused
from tests.support.waiting import eventually
from tests.support.web import Web

DISK = 8192


@pytest.fixture
def tenant(stack):
    with Tenant(stack) as tenant:
        yield tenant


def e2b_create(stack, key, **fields):
    url, body = f"http://{stack.e2b_address}/sandboxes", {"templateID": "base", **fields}
    return httpx.post(url, json=body, headers={"X-API-Key": key}, timeout=90)


def is_closed(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionError:
        return True


def test_a_quota_holds_when_two_replicas_create_at_once(stack, tenant, tmp_path):
    def create(client):
        try:
            return client.create().info.state
        except errors.ResourceExhaustedError as error:
            return error.reason

    tenant.limit(sandboxes=2)
    with another_api(stack, tmp_path) as (address, _), ThreadPoolExecutor(16) as pool:
        outcomes = sorted(pool.map(create, [tenant.member, Client(address, tenant.key())] * 8))
    assert outcomes == ["QUOTA_EXCEEDED"] * 14 + ["running"] * 2
    assert tenant.used == Quota(2, 2, 1024, 2 * DISK)

    since = datetime.now(UTC)
    (used,) = tenant.member.projects.usage(since=since, until=(until := datetime.now(UTC)))
    hours = (until - since).total_seconds() / 3600
    held = (used.sandbox_hours, used.vcpu_hours, used.memory_gib_hours, used.storage_gib_hours)
    assert held == pytest.approx((2 * hours, 2 * hours, hours, 16 * hours))


def test_every_path_that_takes_resources_is_refused_and_loses_nothing(stack, tenant):
    client = tenant.member
    box, volume = client.create(), client.volumes.create("data", size_mib=16)
    process, checkpoint = box.start("sleep 1000", detached=True), box.checkpoint()
    full = Quota(sandboxes=1, vcpus=1, memory_mib=512, storage_mib=2 * DISK + 16)
    assert tenant.used == full
    takers = {
        "sandboxes": [
            client.create,
            lambda: client.create(checkpoint=checkpoint),
            box.fork,
            lambda: box.fork(checkpoint=checkpoint),
        ],
        "vcpus": [client.create, lambda: box.reboot(vcpus=2)],
        "memory_mib": [client.create, lambda: box.reboot(memory_mib=768)],
        "storage_mib": [
            client.create,
            box.checkpoint,
            lambda: box.reboot(disk_mib=DISK + 1),
            lambda: client.volumes.create("more", size_mib=16),
        ],
    }
    for name, attempts in takers.items():
        tenant.limit(**dict.fromkeys(takers) | {name: getattr(full, name)})
        for attempt in attempts:
            with refused("QUOTA_EXCEEDED", f"quota of {name} is {getattr(full, name)},"):
                attempt()
    with pytest.raises(errors.SkerryError, match="quota of storage_mib"):
        client.templates.build("more", dockerfile="FROM base\n")
    keeper = Web(stack).refusal(
        "GET", f"/v1/sandboxes/{volume.id}/files?path=/", Authorization=f"Bearer {tenant.key()}"
    )
    assert keeper[:2] == (429, "QUOTA_EXCEEDED")
    assert e2b_create(stack, tenant.key()).status_code == 429
    assert (tenant.used, [each.id for each in box.processes.list()]) == (full, [process.id])

    # Over a quota that was lowered, it can still do what takes no more.
    tenant.limit(vcpus=0, storage_mib=0)
    box.pause()
    box.resume()
    box.suspend()
    assert tenant.used == Quota(1, 0, 0, full.storage_mib)
    for attempt in (box.resume, lambda: box.run("true"), lambda: box.rollback(checkpoint)):
        with refused("QUOTA_EXCEEDED", "quota of vcpus is 0"):
            attempt()
    tenant.limit(vcpus=1)
    assert [each.id for each in box.processes.list()] == [process.id]


def test_a_forks_clone_of_a_volume_counts_as_storage(tenant):
    tenant.member.volumes.create("data", size_mib=64)
    box = tenant.member.create(volumes="data:/data")
    tenant.limit(storage_mib=2 * DISK + 64)
    with refused("QUOTA_EXCEEDED", f"would take it to {2 * DISK + 128};"):
        box.fork()


def test_a_ceiling_bounds_every_policy_and_a_lower_one_closes_connections(stack, tenant, internet):
    ceiling = Rules(["*.test", f"tcp://db.test:{net.ECHO_PORT}"], ["api.test/admin"])
    tenant.limit(egress_ceiling=ceiling, egress_default=Rules("api.test"))
    member = tenant.member
    with stand_in(stack, client=member) as client:
        box = client.sandbox
        assert box.info.allow == ["api.test"]
        for attempt in (
            lambda: member.create(allow="example.com"),
            lambda: box.set_policy(net.SHARED),
            lambda: member.templates.build("b", dockerfile="FROM base\n", allow="example.com"),
        ):
            with refused("BEYOND_CEILING"):
                attempt()

        box.set_policy("*")
        assert client.get("https://elsewhere.test/").status == 200
        with internet.seeing_no_request():
            for url in ("https://api.test/admin", "http://example.com/", f"http://{net.SHARED}/"):
                answer = client.get(url)
                assert (answer.status, "egress ceiling" in answer.text) == (403, True), url
        with (
            client.connect("db.test", net.ECHO_PORT, tls=False) as echo,
            client.connect("api.test") as kept,
        ):
            echo.sendall(b"\0hello")
            assert echo.recv(6) == b"\0hello"
            assert ask(kept, request("api.test")).status == 200
            tenant.limit(egress_ceiling=Rules("GET api.test"))
            assert is_closed(echo)
            assert ask(kept, request("api.test")).status == 200
            assert ask(kept, request("api.test", "/", "DELETE")).status == 403
        assert client.resolve("elsewhere.test") == SINKHOLE

        (child,) = box.fork()
        fetch = "for h in api elsewhere; do curl -so /dev/null -w '%{http_code} ' $h.test; done"
        assert child.run(fetch).stdout == "200 403 "

    key = tenant.key()
    assert (
        e2b_create(
            stack, key, network={"denyOut": ["0.0.0.0/0"], "allowOut": ["example.com"]}
        ).status_code
        == 403
    )
    assert member.get(e2b_create(stack, key).json()["sandboxID"]).info.allow == ["api.test"]


def test_an_internal_range_takes_both_the_nodes_listing_and_the_projects_grant(
    stack, tenant, internet
):
    allow = ["intranet.test", net.LISTED, net.UNLISTED]
    with stand_in(stack, client=tenant.member, allow=allow) as client:
        with internet.never_contacting(net.LISTED):
            for url in ("http://intranet.test/", f"http://{net.LISTED}/"):
                assert "project's internal ranges" in client.get(url).text
        tenant.limit(internal_ranges="10.0.0.0/8")
        assert client.get("https://intranet.test/").status == 200
        with internet.never_contacting(net.UNLISTED):
            assert client.get(f"http://{net.UNLISTED}/").status == 403
        with client.connect(net.LISTED, net.ECHO_PORT, tls=False) as echo:
            echo.sendall(b"\0hello")
            assert echo.recv(6) == b"\0hello"
            tenant.limit(internal_ranges="10.77.1.0/24")
            assert is_closed(echo)


def test_a_key_is_on_record_for_its_commands_and_takes_its_tokens_and_links_with_it(stack, tenant):
    key = stack.client.keys.create(project=tenant.id)
    client, web = Client(stack.address, key.secret), Web(stack)
    box = client.create(name="work", env={"TOKEN": "the-value"})
    client.secrets.set("github", "the-value", hosts="api.test")
    token = web.ok(
        "POST", "/v1/accessTokens", {"sandbox": "work"}, Authorization=f"Bearer {key.secret}"
    )
    by_token = {"Authorization": f"Bearer {token['token']}"}
    started = {"argv": ["sleep", "1000"], "env": {"OWN": "the-value"}, "stdin": "dGhlLXZhbHVl"}
    web.ok("POST", f"/v1/sandboxes/{box.id}/processes:start", started, **by_token)
    link, running = box.ports.preview(80), box.start("echo begun; sleep 1000")
    output = running.output()
    assert next(output).data == b"begun\n"
    build = web.ok(
        *("POST", "/v1/builds", {"name": "slow", "dockerfile": "FROM base\nRUN sleep 1000\n"}),
        Authorization=f"Bearer {key.secret}",
    )

    def calls():
        return tenant.member.audit.list(key=key.id, kinds="call")

    eventually(
        lambda: any(each.sandbox not in ("", box.id) and "sleep" in each.detail for each in calls())
    )
    assert "the-value" not in repr(calls())
    story = [(each.method, each.outcome, each.detail) for each in calls() if each.sandbox == box.id]
    assert story[:3] == [
        ("CreateSandbox", "OK", 'sandbox.name="work" sandbox.env=["TOKEN"]'),
        ("CreateAccessToken", "OK", 'sandbox="work"'),
        ("StartProcess", "OK", 'by_token=true argv=["sleep","1000"] env=["OWN"]'),
    ]
    assert 'shell="echo begun; sleep 1000"' in story[-1][2]

    def visit():
        connection = http.client.HTTPConnection(stack.preview_address, timeout=60)
        connection.request("GET", "/", headers={"Skerry-Preview-Token": link.token})
        with connection.getresponse() as response:
            return response.status

    assert visit() == 502
    stack.client.keys.revoke(key.id)
    assert visit() == 403
    assert web.refusal("GET", f"/v1/sandboxes/{box.id}", **by_token)[:2] == (401, "API_KEY_REVOKED")
    with refused("API_KEY_REVOKED"):
        next(output)
    eventually(lambda: tenant.member.templates.builds.get(build["id"]).state == "failed")
    assert [each.id for each in tenant.member.list()] == [box.id]
    assert tenant.member.get("work").run("echo $TOKEN").stdout == "the-value\n"
