"""Two APIs, two controllers and three nodes, on a PostgreSQL and an S3 server of their own."""

import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle

import pytest
from tenacity import RetryError

from skerry import errors
from skerry.v1 import sandbox_pb2, sandbox_pb2_grpc
from skerry_guest.wiring import BUSYBOX
from tests.support import cluster as clusters
from tests.support import s3
from tests.support.counter import Counter
from tests.support.database import given_database
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

DRAINED, CUT, LEFT = "worker-1", "worker-2", "worker-3"
# It starts no program but `sleep`, as starting one is slow under emulation. A checkpoint may come
# in the middle of a request, and the restored copy then writes the rest to a reset connection.
CALL_HOME = (
    "trap '' PIPE;"
    "while sleep 1; do {{ printf 'GET /{0} HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n' >&3;"
    " read -r <&3; }} 3<>/dev/tcp/api.test/80; done &>/dev/null &"
)
LOOK_AROUND = f"{BUSYBOX} ps; cat /proc/net/tcp; curl -si -m 20 http://api.test/"


@pytest.fixture(scope="module")
def store(seaweedfs, tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3"), "first") as store:
        yield store


@pytest.fixture(scope="module")
def database_url():
    with given_database() as url:
        yield url


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, internet, database_url, store):
    folder = tmp_path_factory.mktemp("cluster")
    with clusters.running(folder, internet, database_url, store, "first") as cluster:
        yield cluster


def psql(url, query):
    argv = ("psql", url, "--no-align", "--tuples-only", "--command", query)
    return subprocess.check_output(argv, text=True).strip()


def calling_home(sandbox, internet):
    """Returns a function for the addresses from which its requests have come, in order."""
    path = uuid.uuid4().hex
    sandbox.run(CALL_HOME.format(path))

    def callers():
        return [seen.client for seen in internet.site.seen if seen.target == f"/{path}"]

    eventually(callers)
    return callers


def state_and_node(sandbox):
    return sandbox.refresh().state, sandbox.info.node


@contextmanager
def listening_to(sandbox):
    """One reader follows a command's output all the while, and misses nothing."""
    talking = sandbox.start("until echo $((++n)); read -t 0; do sleep 0.5; done", timeout=900)
    with ThreadPoolExecutor() as pool:
        output = pool.submit(lambda: b"".join(each.data for each in talking.output()))
        try:
            yield
        finally:
            talking.write("\n")
    lines = output.result().split()
    assert lines == [b"%d" % n for n in range(1, max(len(lines), 2) + 1)]


@contextmanager
def serving_throughout(cluster):
    """Creates, runs and deletes through each API in turn. Yields a wait for the next round."""
    stop, rounds = threading.Event(), []

    def serve():
        for control in cycle(cluster.controls):
            if stop.wait(2):
                return
            with control.client.create() as sandbox:
                rounds.append(sandbox.run("echo served").stdout)

    def next_round():
        count = len(rounds)
        eventually(lambda: len(rounds) > count or serving.done())

    with ThreadPoolExecutor() as pool:
        serving = pool.submit(serve)
        try:
            yield next_round
        finally:
            stop.set()
        serving.result()
    assert rounds == ["served\n"] * max(len(rounds), 3)


def test_it_serves_through_a_drain_a_lost_node_and_the_leaders_death(
    cluster, internet, database_url
):
    control, client = cluster.controls[0], cluster.client
    cut, drained = cluster.nodes[CUT], cluster.nodes[DRAINED]
    for name in (DRAINED, LEFT):
        client.nodes.drain(name)
    restored = client.create(allow="api.test", restore_if_lost=True)
    kept, rolled_back = client.create(allow="api.test"), client.create()
    client.nodes.undrain(DRAINED)
    busy, paused, failed = (cluster.create_on(DRAINED) for _ in range(3))
    client.nodes.undrain(LEFT)

    counters = {each: Counter.start(each) for each in (restored, kept, rolled_back, busy, paused)}
    callers = {each: calling_home(each, internet) for each in (restored, kept)}
    checkpoints = {each: each.checkpoint() for each in (restored, rolled_back)}
    for each in checkpoints:
        counters[each].copy().step(each)
    paused.pause()
    failed.run("echo left behind >/root/note; sync; (sleep 0.1; echo c >/proc/sysrq-trigger) &")
    eventually(lambda: failed.refresh().state == "failed")
    with control.channel() as channel:
        sandboxes = sandbox_pb2_grpc.SandboxServiceStub(channel)
        request = sandbox_pb2.SetSandboxDeadlineRequest(sandbox=busy.id, after={"seconds": 3600})
        deadline = sandboxes.SetSandboxDeadline(request, metadata=control.metadata).deadline.time

    with listening_to(busy), cut.cut_off(), serving_throughout(cluster) as next_round:
        drain = control.spawn("node", "drain", DRAINED, "--timeout", "3m", text=True)
        eventually(lambda: psql(database_url, "SELECT 1 FROM operations WHERE verb = 'move'"))
        cluster.leader().kill("controller")
        next_round()
        progress = drain.communicate()[1]
        assert (drain.returncode, "sandboxes have left" in progress) == (0, True), progress
        next_round()

        eventually(lambda: state_and_node(restored) == ("running", LEFT))
        assert client.nodes.get(CUT).lost
        assert (kept.refresh().state, kept.info.failure) == ("failed", f"its node, {CUT}, is lost")
        with pytest.raises(errors.FailedPreconditionError, match="roll it back to a checkpoint"):
            kept.reboot()
        assert "is lost" in control.complaint("project", "set", "default", "--ceiling", "api.test")
        rolled_back.rollback(checkpoints[rolled_back])
        next_round()

        # The copy that was cut off fell silent before the other began. Its neighbour did not.
        with suppress(RetryError):
            eventually(lambda: cluster.nodes[LEFT].ip in callers[restored]())
        assert cluster.nodes[LEFT].ip in callers[restored](), restored.run(LOOK_AROUND).stdout
        count = len(callers[kept]())
        eventually(lambda: len(callers[kept]()) > count + 1)
        assert cut.vmm_pid(restored.id)

    assert drained.sandbox_traces() == set()
    assert [state_and_node(each) for each in (busy, paused)] == [
        ("running", LEFT),
        ("paused", LEFT),
    ]
    with control.channel() as channel:
        get = sandbox_pb2_grpc.SandboxServiceStub(channel).GetSandbox
        request = sandbox_pb2.GetSandboxRequest(sandbox=busy.id)
        assert get(request, metadata=control.metadata).deadline.time == deadline

    events = client.events.list(sandbox=restored.id)
    assert [each.state or each.kind for each in events[-4:]] == [
        *("failed", "resuming", "running", "restore")
    ]
    age = events[-1].time - checkpoints[restored].create_time
    assert events[-1].checkpoint == checkpoints[restored].id
    assert events[-1].age_seconds == pytest.approx(age.total_seconds(), abs=2)

    eventually(lambda: state_and_node(kept) == ("running", CUT))
    eventually(lambda: all(kept.id in trace for trace in cut.sandbox_traces()))
    # Not before that check, as it may be placed on the node that is back.
    failed.reboot()
    assert failed.run("cat /root/note").stdout == "left behind\n"
    for sandbox, counter in counters.items():
        counter.step(sandbox)
    control.ok("project", "set", "default", "--no-ceiling")
    addresses = callers[restored]()
    assert addresses == sorted(addresses)
    for sandbox in (*counters, failed):
        sandbox.delete()


def test_a_drain_with_nowhere_to_go_warns_and_stops_nothing(cluster):
    control, nodes = cluster.controls[1], cluster.client.nodes
    for name in (DRAINED, CUT):
        nodes.drain(name)
    with cluster.client.create() as sandbox:
        warning = control.json("node", "drain", LEFT, "--dry-run")["warning"]
        assert "no other node can restore" in warning
        assert ("sandboxes (1)" in warning, nodes.get(LEFT).draining) == (True, False)
        assert "drain it first" in control.complaint("node", "rm", LEFT)
        nodes.drain(LEFT)
        eventually(lambda: f"{sandbox.id} was not moved" in nodes.drain(LEFT).problem)
        result = control.skerry("node", "drain", LEFT, "--timeout", "0.1s")
        assert (result.returncode, b"still has sandboxes (1)" in result.stderr) == (1, True)
        assert "connected,draining" in control.ok("node", "ls")
        assert sandbox.run("echo here").stdout == "here\n"
        assert "does not exist" in control.complaint("node", "drain", "worker-9")
    for name in cluster.nodes:
        control.ok("node", "undrain", name)


def test_a_drain_moves_only_as_many_as_there_is_room_for(cluster):
    nodes = cluster.client.nodes
    for name in (CUT, LEFT):
        nodes.drain(name)
    with ExitStack() as held:
        pair = [held.enter_context(cluster.client.create()) for _ in range(2)]
        nodes.undrain(LEFT)
        hog = cluster.client.create(memory_mib=clusters.NODE_MEMORY_MIB - 512)
        eventually(lambda: "memory free" in nodes.drain(DRAINED).problem)
        assert sorted(map(state_and_node, pair)) == [("running", DRAINED), ("running", LEFT)]
        hog.delete()
        assert nodes.wait_until_drained(DRAINED).total == 2
    for name in cluster.nodes:
        nodes.undrain(name)


def test_it_is_restored_from_a_backup_and_the_outage_ends_no_sandbox(
    cluster, internet, database_url, store, tmp_path
):
    control, client = cluster.controls[0], cluster.client
    client.secrets.set("token", "kept safe", hosts="api.test", header="X-Token: {}")
    client.volumes.create("notes", size_mib=64)
    with client.create(volumes="notes:/notes") as writer:
        writer.run("echo written >/notes/note")
    asleep = client.create(allow="api.test", secrets="token")
    awake = client.create(allow="api.test", restore_if_lost=True)
    counters = {each: Counter.start(each) for each in (asleep, awake)}
    callers = calling_home(awake, internet)
    asleep.suspend()
    first = control.skerry("backup", tmp_path / "backup")
    assert (first.returncode, b"new objects: 0" in first.stderr) == (0, False), first.stderr
    assert b"new objects: 0" in control.skerry("backup", tmp_path / "backup").stderr
    wrong = {"SKERRY_OBJECT_STORE_URL": "s3://first/mistyped"}
    assert "store lacks" in control.complaint("backup", tmp_path / "backup", env=wrong)
    unknown = client.create()
    assert "in use by Skerry" in control.complaint("restore", tmp_path / "backup")

    clusters.each_at_once(lambda each: each.ok("down"), cluster.controls)
    psql(database_url, "CREATE DATABASE second")
    assert store.put("second")
    for each in cluster.controls:
        each.configure(
            database_url=database_url.replace("/postgres?", "/second?"),
            object_store_url="s3://second",
        )
    control.ok("restore", tmp_path / "backup")
    for node in cluster.nodes.values():
        node.drop_snapshots_from_the_node()
    audit = cluster.nodes[awake.info.node].layout.state("gateway") / "audit"
    eventually(lambda: any(b"out of touch" in path.read_bytes() for path in audit.iterdir()))
    count = len(callers())
    clusters.each_at_once(lambda each: each.ok("up", "--detach", "--no-node"), cluster.controls)
    cluster.wait_until_whole()

    eventually(lambda: len(callers()) > count)
    assert "failed" not in [event.state for event in client.events.list(sandbox=awake.id)]
    for sandbox, counter in counters.items():
        counter.step(sandbox)
    asleep.run("curl -s https://api.test/restored")
    assert internet.site.last("/restored").headers["x-token"] == "kept safe"
    assert control.ok("run", "-v", "notes:/notes", "--", "cat", "/notes/note") == "written\n"
    home = cluster.nodes[unknown.info.node]
    eventually(lambda: not any(unknown.id in trace for trace in home.sandbox_traces()))
