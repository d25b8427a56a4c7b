"""One installation, from `deploy/compose/init` to `docker compose down`. The tests run in order."""

import json
import urllib.request

import pytest

from skerry_common.settings import SERVICES
from tests.support import assets
from tests.support.composed import open_composed
from tests.support.internet import RESOLVER
from tests.support.manual import Reader, example
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(900)

UNPRIVILEGED = ("api", "controller", "credential", "e2b", "gateway", "template", "vm")


@pytest.fixture(scope="module")
def composed(internet):
    with open_composed(egress_resolver=RESOLVER, warm_slots=1, pool_size_gib=16) as composed:
        yield composed


@pytest.fixture(scope="module")
def sandbox(composed):
    """It has a process that no reboot of the guest would start again."""
    sandbox = composed.client.create(allow=["site.test:80"])
    assert sandbox.run("setsid sleep 9999 >/dev/null 2>&1 & echo $! >/run/pid").exit_code == 0
    return sandbox


def is_alive(sandbox):
    return sandbox.run("cat /proc/$(cat /run/pid)/comm").stdout == "sleep\n"


def reaches_its_site(sandbox):
    return sandbox.run("curl -sm 20 http://site.test/").stdout == "hello from site.test\n"


def vmm_pid(composed, sandbox):
    script = 'grep -ls "$0" /proc/[0-9]*/cgroup | cut -d/ -f3'
    (pid,) = composed.host.run("sh", "-c", script, sandbox.id).split()
    return pid


def get(url, **headers):
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=30) as answer:
        return json.load(answer)


def test_the_manuals_commands_build_the_image_and_run_a_sandbox(composed):
    build = example("deploy.md", "docker build")
    composed.shell(build.changing(" .", " --build-arg BASE_IMAGE=stand-in/debian .").text)
    init, up, *as_a_client = example("deploy.md", "docker compose up").commands
    composed.shell(f"set -e\n{init}{up}")
    assert Reader(composed.checkout, {}).runs("".join(as_a_client)) == "hello\n"


def test_a_sandbox_runs_commands_and_reaches_only_what_it_may(sandbox, internet):
    assert sandbox.run("python3 -c 'print(6 * 7)'").stdout == "42\n"
    assert reaches_its_site(sandbox)
    with internet.seeing_no_request():
        assert sandbox.run("curl -fsm 20 http://other.test/").exit_code != 0


def test_http_and_e2b_are_served_on_their_ports(composed, sandbox):
    key = composed.secret("api-key")
    listed = get("http://127.0.0.1:7424/v1/sandboxes", Authorization=f"Bearer {key}")
    assert [each["id"] for each in listed["sandboxes"]] == [sandbox.id]
    assert isinstance(get("http://127.0.0.1:7426/v2/sandboxes", **{"X-API-Key": key}), list)


def test_unprivileged_services_have_no_capability_left(composed):
    uids = {}
    for name in UNPRIVILEGED:
        status = composed.status_of(composed.inspect(name)["State"]["Pid"])
        assert (int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == (0, ["1"]), name
        (uids[name],) = set(status["Uid"])
    assert "0" not in uids.values()
    assert len({uids[name] for name in ("gateway", "template", "vm")}) == 3


def test_the_object_store_wants_its_key(composed):
    ask = ("curl", "-so/dev/null", "-w%{http_code}")
    assert composed.run("exec", "controller", *ask, "http://s3:8333/skerry") == "403"
    assert composed.attempt("exec", "controller", *ask, "http://s3:8888/").stdout == "000"


def test_prometheus_scrapes_every_service_and_has_the_alerts(composed):
    def scraped():
        targets = get("http://127.0.0.1:9090/api/v1/targets")["data"]["activeTargets"]
        return {t["labels"]["instance"].partition(":")[0] for t in targets if t["health"] == "up"}

    eventually(lambda: scraped() == set(SERVICES))
    assert get("http://127.0.0.1:9090/api/v1/rules")["data"]["groups"]


def test_a_second_init_changes_no_secret(composed):
    def secrets():
        paths = [composed.checkout / ".env", *composed.checkout.glob("deploy/compose/secrets/*/*")]
        return {path: path.read_bytes() for path in paths}

    before = secrets()
    composed.initialise()
    assert secrets() == before
    for name in (".env", "deploy/compose/secrets"):
        assert (composed.checkout / name).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", [*SERVICES, "node", "postgres", "s3"])
def test_a_sandbox_outlives_the_restart_of_a_container(composed, sandbox, name):
    vmm, process = vmm_pid(composed, sandbox), composed.inspect(name)["State"]["Pid"]
    composed.run("restart", "--no-deps", name)
    composed.wait_until_healthy(name)
    assert composed.inspect(name)["State"]["Pid"] != process
    assert vmm_pid(composed, sandbox) == vmm
    assert is_alive(sandbox)
    eventually(lambda: reaches_its_site(sandbox))


def test_a_sandbox_outlives_all_of_the_containers(composed, sandbox):
    vmm = vmm_pid(composed, sandbox)
    composed.run("down")
    assert composed.run("ps", "--all", "--quiet") == ""
    composed.up()
    assert vmm_pid(composed, sandbox) == vmm
    assert is_alive(sandbox)
    assert reaches_its_site(sandbox)


def test_an_adopted_sandbox_forks_and_rolls_back(composed, sandbox):
    before = sandbox.checkpoint()
    (copy,) = sandbox.fork(1)
    assert is_alive(copy)
    copy.delete()
    sandbox.run("kill $(cat /run/pid)")
    sandbox.rollback(before)
    assert is_alive(sandbox)


def test_a_volume_passes_from_one_sandbox_to_the_next(composed):
    composed.client.volumes.create("work")
    for command in ("echo kept >/work/note", "grep kept /work/note"):
        with composed.client.create(volumes="work:/work") as sandbox:
            assert sandbox.run(command).exit_code == 0


def test_the_jailer_can_start_firecracker_in_the_data_planes_container(composed):
    """No guest can be counted on to boot under this machine's KVM, so it only shows its version."""
    folder = composed.layout.home / "firecracker"
    composed.host.run("cp", "--archive", f"/cache/{assets.firecracker().name}", folder)
    shown = composed.run(
        *("exec", "dataplane", folder / "jailer", "--exec-file", folder / "firecracker"),
        *("--id", "trial", "--uid", "1234", "--gid", "1234"),
        *("--chroot-base-dir", composed.layout.pool / "scratch", "--", "--version"),
    )
    assert "Firecracker v1.12.1" in shown


def test_after_leave_nothing_stays_and_another_pool_resumes_the_sandbox_from_s3(composed, sandbox):
    assert "Traceback" not in composed.run("logs")
    composed.run("exec", "vm", "skerry", "node", "leave")
    assert sandbox.refresh().state == "suspended"
    composed.run("stop")
    assert composed.kernel_traces() == []
    composed.host.run("rm", "-rf", composed.layout.pool, composed.layout.home / "pool.btrfs")
    # After a reboot, the engine heeds no order.
    names = (*reversed(SERVICES), "node", "s3", "postgres")
    composed.host.run("docker", "start", *(f"skerry-{name}-1" for name in names))
    for name in names:
        composed.wait_until_healthy(name)
    assert is_alive(sandbox)


def test_what_a_down_left_running_can_be_ended(composed):
    composed.run("down")
    assert composed.kernel_traces() != []
    composed.run("run", "--rm", "--no-deps", "node", "down", "--force")
    assert composed.kernel_traces() == []
