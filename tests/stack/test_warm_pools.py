"""Creates on a node with the default pools, and memory for four sandboxes."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from skerry import errors, limits
from skerry.internal.v1.controller_pb2 import OfferSlotRequest, SlotKind
from skerry.internal.v1.controller_pb2_grpc import ControllerServiceStub
from skerry.v1 import sandbox_pb2, sandbox_pb2_grpc
from skerry_common.calling import dial
from tests.support.stack import Stack
from tests.support.tenants import Tenant, refused
from tests.support.waiting import eventually
from tests.support.web import Web


@pytest.fixture(scope="module")
def stack(tmp_path_factory, internet):
    home = tmp_path_factory.mktemp("pools")
    # An empty setting is an unset one.
    stack = Stack(home, internet=internet, warm_slots="", spare_vmms="", node_memory_mib=2048)
    with stack.running():
        yield stack


def slots(stack):
    """The ids of the machines that have no sandbox, and of those among them that are paused."""
    manifests = stack.layout.state("vm").glob("sandboxes/*.json")
    waiting = {each.stem for each in manifests if phase(each) == "slot"}
    return waiting, {id for id in waiting if any(stack.layout.jails.glob(f"*/{id}/paused"))}


def phase(manifest):
    try:
        return json.loads(manifest.read_text())["phase"]
    except FileNotFoundError:
        return None


def warm(stack, at_least=2, without=()):
    """Waits until the controller knows of just the warm slots that the node has."""

    def known():
        found = slots(stack)[1]
        is_known = stack.client.nodes.list()[0].warm_slots == len(found) >= at_least
        return is_known and found.isdisjoint(without) and found

    return eventually(known)


def phases(stack, sandbox):
    spans = {span.name for span in stack.client.trace(sandbox.id).spans}
    return spans & {"claim", "disk", "vmm_start", "restore"}


def test_a_slot_becomes_its_owners_and_is_never_used_again(stack, internet):
    waiting = warm(stack)
    stack.client.secrets.set("token", "a-token-for-a-slot", hosts="api.test", env="TOKEN")
    options = {"env": {"OWNER": "first"}, "allow": ["api.test"], "secrets": ["token"]}
    look = "hostname; cat /etc/machine-id; head -c 16 /dev/urandom | md5sum | cut -c-32"
    before = time.time()
    with stack.client.create(**options) as first, stack.client.create() as second:
        assert {first.id, second.id} == waiting
        assert phases(stack, first) == phases(stack, second) == {"claim"}
        assert first.processes.list(show_ended=True) == []
        owner, now = first.run("echo $OWNER $EPOCHREALTIME").stdout.split()
        assert owner == "first"
        assert before - 1 < float(now) < time.time() + 1
        fetch = "curl -s -o /dev/null -w '%{http_code}' https://api.test/from-a-slot"
        assert first.run(fetch).stdout == "200"
        sent = internet.site.last("/from-a-slot").headers["authorization"]
        assert sent == "Bearer a-token-for-a-slot"
        assert second.run(f"echo -n $OWNER$TOKEN; {fetch}").stdout == "403"
        ours, theirs = first.run(look).stdout.split(), second.run(look).stdout.split()
        assert (ours[0], theirs[0], len({*ours, *theirs})) == (first.id, second.id, 6)
        first.run("echo kept >/dev/shm/note")
        first.suspend()
        assert first.run("cat /dev/shm/note").stdout == "kept\n"
    warm(stack, without=waiting)
    assert [each for each in stack.sandbox_traces() if first.id in each or second.id in each] == []


def test_a_burst_fills_the_node_and_leaves_a_larger_pool(stack):
    eventually(lambda: len(slots(stack)[0]) == len(warm(stack)) + 2)
    with ThreadPoolExecutor() as threads:
        made = list(threads.map(lambda _: stack.client.create(), range(4)))
        seen = [phases(stack, each) for each in made]
        assert {"claim"} in seen
        assert {"restore"} in seen
        eventually(lambda: not slots(stack)[1])
        refusing = [threads.submit(each, stack) for each in (by_sdk, by_grpc, by_http)]
        assert [each.result() for each in refusing] == [5, 5, 5]
        list(threads.map(lambda each: each.delete(), made))
    assert len(warm(stack, at_least=4)) == 4


def by_sdk(stack):
    with pytest.raises(errors.ResourceExhaustedError, match="try again") as refusal:
        stack.client.create()
    return refusal.value.retry_after_seconds


def by_grpc(stack):
    request, hint = sandbox_pb2.CreateSandboxRequest(), error_details_pb2.RetryInfo()
    with stack.channel() as channel, pytest.raises(grpc.RpcError) as refusal:
        sandbox_pb2_grpc.SandboxServiceStub(channel).CreateSandbox(request, metadata=stack.metadata)
    status = dict(refusal.value.trailing_metadata())[errors.STATUS_DETAILS_KEY]
    assert any(each.Unpack(hint) for each in status_pb2.Status.FromString(status).details)
    return hint.retry_delay.seconds


def by_http(stack):
    response = Web(stack).open("POST", "/v1/sandboxes", {})
    assert response.status == 429
    return int(response.headers["Retry-After"])


def test_a_create_that_is_refused_or_repeated_uses_up_no_slot(stack):
    with stack.client.create(name="taken", request_id="once") as first:
        waiting, full = warm(stack), Tenant(stack, sandboxes=0).member
        for _ in range(6):
            with refused("QUOTA_EXCEEDED"):
                full.create()
            with pytest.raises(errors.AlreadyExistsError):
                stack.client.create(name="taken")
            assert stack.client.create(name="taken", request_id="once").id == first.id
        with stack.client.create() as second:
            assert second.id in waiting


async def test_a_slot_that_nobody_comes_for_is_discarded(stack):
    waiting, kind = warm(stack), SlotKind(template="base", disk_mib=limits.DEFAULT_DISK_MIB)
    kind.shape.vcpus, kind.shape.memory_mib = limits.DEFAULT_VCPUS, limits.DEFAULT_MEMORY_MIB
    async with dial(stack.layout.address("controller")) as channel:
        offer = await ControllerServiceStub(channel).OfferSlot(OfferSlotRequest(kind=kind))
    assert offer.slot_id in waiting
    eventually(lambda: not any(offer.slot_id in each for each in stack.sandbox_traces()))


def test_slots_that_die_are_replaced_and_cost_a_create_only_time(stack):
    waiting = warm(stack)
    pids = [stack.vmm_pid(id) for id in waiting]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        creating = threads.submit(stack.client.create)
        eventually(lambda: waiting - slots(stack)[0])
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    with creating.result() as sandbox:
        assert sandbox.id in waiting
        assert phases(stack, sandbox) == {"claim", "disk", "vmm_start", "restore"}
        warm(stack, without=waiting)
        assert sandbox.run("echo alive").stdout == "alive\n"


@pytest.mark.parametrize("service", ["controller", "dataplane", "vm"])
def test_a_restart_keeps_claimed_slots_and_leaks_no_others(stack, service):
    warm(stack)
    with stack.client.create() as claimed:
        earlier = slots(stack)[0]
        stack.kill(service)
        stack.wait_until_well()
        assert claimed.run("echo alive").stdout == "alive\n"
    if service != "controller":
        eventually(lambda: not any(id in each for id in earlier for each in stack.sandbox_traces()))
    warm(stack)
    with stack.client.create() as sandbox:
        assert phases(stack, sandbox) == {"claim"}


@pytest.mark.long
def test_a_templates_pool_follows_its_tag_and_goes_with_it(stack):
    def build(word):
        dockerfile = f"FROM base\nRUN echo {word} >/version\n"
        return stack.client.templates.build("app", dockerfile=dockerfile)

    def slots_with(word):
        def has_it(id):
            disk = stack.layout.disk(id)
            cat = ["debugfs", "-c", "-R", "cat /version", disk]
            return subprocess.run(cat, capture_output=True, text=True).stdout == f"{word}\n"

        return set(filter(has_it, warm(stack, at_least=1)))

    build("one")
    with stack.client.create(template="app") as first:
        assert "claim" not in phases(stack, first)
    eventually(lambda: slots_with("one"))
    build("two")
    waiting = eventually(lambda: not slots_with("one") and slots_with("two"))
    with stack.client.create(template="app") as second:
        assert (second.id in waiting, phases(stack, second)) == (True, {"claim"})
        assert second.run("cat /version").stdout == "two\n"
    eventually(lambda: slots_with("two"))
    stack.forget_builds()
    eventually(lambda: not slots_with("two"))


def test_down_leaves_no_slot_in_the_kernel(stack):
    warm(stack)
    stopping = stack.skerry("down")
    assert (stopping.returncode, b"Suspending" in stopping.stderr) == (0, False)
    assert stack.kernel_traces() == []
