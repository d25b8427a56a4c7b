"""A sandbox's life, through E2B's SDK."""

from datetime import UTC, datetime

import e2b
import httpx
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("e2b_env")


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


def start_sleeper(box):
    sleeper = box.commands.run("sleep 1000", background=True, timeout=0)
    sleeper.disconnect()
    return sleeper.pid


def pids(box):
    return [each.pid for each in box.commands.list()]


def test_a_sandbox_has_e2bs_defaults_and_a_timeout_that_moves(stack):
    with Sandbox.create(envs={"A": "1"}, metadata={"team": "a"}, idempotency_key="once") as box:
        again = Sandbox.create(envs={"A": "1"}, metadata={"team": "a"}, idempotency_key="once")
        assert again.sandbox_id == box.sandbox_id
        said = box.commands.run(
            "mkdir /code/a /usr/local/lib/a && whoami; pwd; echo $A $E2B_SANDBOX $E2B_SANDBOX_ID"
        ).stdout
        assert said == f"user\n/home/user\n1 true {box.sandbox_id}\n"
        info = box.get_info()
        assert (info.template_id, info.metadata, info.state) == ("base", {"team": "a"}, "running")
        assert (info.lifecycle["on_timeout"], info.lifecycle["auto_resume"]) == ("kill", False)
        assert round((info.end_at - info.started_at).total_seconds(), -2) == 300
        (*_, sample) = box.get_metrics()
        assert 0 < sample.mem_used < sample.mem_total <= 512 << 20

        box.set_timeout(5000)
        box.connect(timeout=10)
        assert 4000 < seconds_left(box) <= 5000
        box.connect(timeout=9000)
        assert seconds_left(box) > 8000
        box.set_timeout(0)
        assert not box.is_running()
        for call in (box.get_info, box.connect, lambda: box.set_timeout(60)):
            with pytest.raises(e2b.SandboxNotFoundException):
                call()
        eventually(lambda: box.sandbox_id not in [each.id for each in stack.client.list()])
    with pytest.raises(e2b.SandboxNotRunningException):
        box.commands.run("true")
    assert not box.kill()


@pytest.mark.long
def test_a_paused_sandbox_sleeps_until_it_is_asked_for_and_lists_say_so():
    def listed(order=None, **query):
        pages, found = Sandbox.list(SandboxQuery(**query), limit=1, order=order), []
        while pages.has_next:
            found += [each.sandbox_id for each in pages.next_items()]
        return found

    both = {"set": "é & =%20"}
    with Sandbox.create(metadata=both) as old, Sandbox.create(metadata=both | {"n": "2"}) as new:
        pid = start_sleeper(old)
        assert [old.pause(strict=True), old.pause()] == [True, False]
        assert (old.is_running(), old.get_metrics()) == (False, [])
        with pytest.raises(e2b.SandboxNotRunningException):
            old.files.read("/etc/hostname")

        assert listed(metadata=both) == [new.sandbox_id, old.sandbox_id]
        assert listed("asc", metadata=both, template="base") == [old.sandbox_id, new.sandbox_id]
        assert listed(metadata={"n": "2"}) == [new.sandbox_id]
        assert listed(metadata=both, state=[SandboxState.PAUSED]) == [old.sandbox_id]
        assert listed(started_after=new.get_info().started_at) == [new.sandbox_id]

        old.set_paused_retention(7200)
        kept = old.get_info().paused_expires_at - old.get_info().end_at
        assert kept.total_seconds() == 7200
        with pytest.raises(e2b.SandboxException, match="does not support another cpuCount"):
            old.connect(on_resume={"action": "restore", "memory_mb": 768})
        assert pids(old.connect(timeout=100)) == [pid]
        assert seconds_left(old) <= 100

        old.files.write("kept", "on disk")
        old.pause(mode="filesystem")
        assert (pids(old.connect()), old.files.read("kept")) == ([], "on disk")


def test_a_sandbox_pauses_at_its_timeout_and_traffic_wakes_it_if_that_was_asked(stack):
    with Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}) as box:
        attached = box.commands.run("sleep 1000", background=True, timeout=0)
        box.set_timeout(0)
        assert box.get_info().state == "paused"
        # Its reader is told, and does not wake it.
        with pytest.raises(e2b.TimeoutException):
            attached.wait()
        eventually(lambda: stack.client.get(box.sandbox_id).info.state == "suspended")
        assert pids(box) == [attached.pid]
        assert box.get_info().state == "running"
        assert seconds_left(box) > 200


def test_snapshots_and_forks_keep_memory_and_each_has_its_own_token(stack, e2b_env):
    with Sandbox.create() as box:
        pid = start_sleeper(box)
        box.files.write("note", "before")
        snapshot = box.create_snapshot(name="ready:v1")
        assert [each.names for each in box.list_snapshots().next_items()] == [["ready:v1"]]
        box.files.write("note", "after")
        with box.fork(timeout=600)[0] as child, Sandbox.create("ready:v1") as restored:
            assert (pids(child), child.files.read("note")) == ([pid], "after")
            assert (pids(restored), restored.files.read("note")) == ([pid], "before")
            assert child.commands.run("echo $E2B_SANDBOX_ID").stdout.strip() == child.sandbox_id
            assert 400 < seconds_left(child) <= 600

            def status(token, id, path="/files?path=note"):
                headers = {"X-Access-Token": token, "X-API-Key": token, "E2b-Sandbox-Id": id}
                return httpx.get(e2b_env["E2B_API_URL"] + path, headers=headers).status_code

            token, own, other = box._envd_access_token, box.sandbox_id, child.sandbox_id
            assert [status(token, own), status(token, other)] == [200, 401]
            assert status(token.replace(own, other), other) == 401
            assert status(token, own, "/v2/sandboxes") == 401
            assert status(token, own, f"/sandboxes/{own}") == 401
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"network": {"egress_proxy": {"address": "proxy.test:1080"}}}, "'network.egressProxy'"),
        ({"iam": {"tokens": {"a": {"audience": "b", "token_type": "JWT-SVID"}}}}, "'iam'"),
        ({"template": "base", "mcp": {"fetch": {}}}, "does not support the option 'mcp'"),
        ({"network": {"allow_out": ["2001:db8::1"]}}, "does not support IPv6"),
        ({"network": {"allow_out": ["api.test"]}}, "add ALL_TRAFFIC"),
        ({"metadata": {"skerry.build": "x"}}, "'skerry.build' is Skerry's"),
        ({"volume_mounts": {"/data": "absent"}}, "'absent' does not exist"),
        ({"template": "absent"}, "template 'absent' does not exist; choose from: base"),
        ({"cpu_count": 33}, "vcpus cannot be 33"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(options, named):
    with pytest.raises(e2b.SandboxException, match=named):
        Sandbox.create(**options)


def test_every_error_has_e2bs_shape(e2b_env):
    with pytest.raises(e2b.AuthenticationException, match="skerry env"):
        Sandbox.create(api_key="e2b_" + "0" * 64)
    key = {"X-API-Key": e2b_env["E2B_API_KEY"]}
    with httpx.Client(base_url=e2b_env["E2B_API_URL"], headers=key) as http:
        for reply, status, words in (
            (http.get("/sandboxes/x/logs"), 501, "does not support 'GET /sandboxes/x/logs'"),
            (http.get("/v2/sandboxes?colour=red"), 400, "the option 'colour'"),
            (http.get("/v2/sandboxes?nextToken=%ff"), 400, "page_token"),
            (
                http.get("/v2/sandboxes?startedAfter=0001-01-01T00:00:00%2B10:00"),
                400,
                "'startedAfter'",
            ),
            (http.post("/volumes", content=b'{"name": "\xed\xa0\x80"}'), 400, "not JSON"),
            (http.get("/sandboxes/%00%ff"), 404, "does not exist"),
            (http.post("/sandboxes", content=b"{"), 400, "not JSON"),
            (http.post("/sandboxes", content=b'{"templateID": "\\ud800"}'), 400, "not JSON"),
            (http.post("/sandboxes", json={"templateID": "base", "timeout": -1}), 400, "'timeout'"),
            (http.post("/sandboxes", content=bytes(17 << 20)), 400, "the limit is 16777216"),
            (http.get("/health"), 401, "X-Access-Token"),
            (http.get("/", headers={"E2b-Sandbox-Port": "0"}), 400, "the port cannot be '0'"),
        ):
            assert (reply.status_code, reply.json()["code"]) == (status, status)
            assert words in reply.json()["message"]
