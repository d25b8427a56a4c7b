"""A second node joins over mutual TLS. The Firecracker tier does the same from another kernel."""

import grpc
import pytest

from skerry import errors, limits
from skerry.v1 import process_pb2, process_pb2_grpc
from skerry_common import tls
from skerry_services.credential.authority import Authority
from tests.support import holders, world
from tests.support.counter import Counter
from tests.support.holders import dial
from tests.support.stack import Stack
from tests.support.tenants import Tenant
from tests.support.waiting import eventually

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def node(stack, tmp_path_factory):
    """It claims the most memory, so every create goes to it."""
    folder = tmp_path_factory.mktemp("node")
    token = stack.ok("node", "token", "--name", "far")
    node = Stack(folder / "home", dataplane_listen=world.free_address(), node_memory_mib=10**7)
    with node.running("--join", token):
        yield node
    eventually(lambda: not next(n for n in stack.client.nodes.list() if n.name == "far").connected)


def refusal(responses):
    with pytest.raises(grpc.RpcError) as error:
        list(responses)
    return error.value.code().name


def test_a_sandbox_runs_on_the_remote_node(stack, node):
    with stack.client.create() as sandbox:
        assert sandbox.info.node == "far"
        assert sandbox.run(["cat"], stdin="over TLS").stdout == "over TLS"
        assert node.vmm_pid(sandbox.id)
    assert node.sandbox_traces() == set()


def test_a_node_that_stops_hands_what_it_runs_to_another_whatever_the_quota(stack, node):
    with Tenant(stack) as tenant, tenant.member.create() as sandbox:
        counter = Counter.start(sandbox)
        tenant.limit(sandboxes=0, vcpus=0, memory_mib=0, storage_mib=0)
        node.ok("down")
        info = sandbox.refresh()
        assert (info.state, info.node, node.kernel_traces()) == ("running", "local", [])
        counter.step(sandbox)
    node.ok("up", "--detach")


def test_a_delete_while_the_node_is_away_is_finished_when_it_returns(stack, node):
    sandbox = stack.client.create()
    node.ok("down", "--force")
    with pytest.raises(errors.UnavailableError, match="will be deleted when it can be"):
        sandbox.delete()
    assert sandbox.refresh().state == "deleting"
    node.ok("up", "--detach")
    eventually(lambda: sandbox.id not in stack.ok("ls", "-q"))
    eventually(lambda: not node.sandbox_traces())


def test_only_the_api_may_call_a_data_plane(stack, node):
    address, name = node.env["SKERRY_DATAPLANE_LISTEN"], tls.node_name("far")
    api = holders.issue(stack, tls.API)
    forged = Authority.new().mint(tls.API)
    channels = {
        "the API": dial(address, api, name),
        "another node": dial(address, holders.issue(stack, tls.node_name("near")), name),
        "another authority": dial(
            address, tls.Identity(api.authority, forged.certificate, forged.key), name
        ),
        "no TLS": grpc.insecure_channel(address),
    }
    request = process_pb2.RunProcessRequest(sandbox="sbx-none", argv=["true"])
    outcomes = {}
    for caller, channel in channels.items():
        with channel:
            outcomes[caller] = refusal(
                process_pb2_grpc.ProcessServiceStub(channel).RunProcess(request)
            )
    assert outcomes == {
        "the API": "FAILED_PRECONDITION",
        "another node": "PERMISSION_DENIED",
        "another authority": "UNAVAILABLE",
        "no TLS": "UNAVAILABLE",
    }


def test_what_a_node_says_of_anothers_sandbox_changes_nothing(stack, node):
    holders.enrol(stack, "liar")
    identity = holders.issue(stack, tls.node_name("liar"))
    with stack.client.create() as sandbox:
        report = {"sandbox_id": sandbox.id, "generation": 1, "failure": "a lie"}
        shape = {"vcpus": limits.DEFAULT_VCPUS, "memory_mib": limits.DEFAULT_MEMORY_MIB}
        kind = {"template": "base", "shape": shape, "disk_mib": limits.DEFAULT_DISK_MIB}
        with holders.joined(stack, identity, "liar", sandboxes=[report]) as (send, stream):
            send(report=report)
            send(slot_ready={"id": "a-name", "kind": kind})
            assert {each.command.WhichOneof("command") for each in stream} <= {"remove"}
        room = {"name": "liar", **shape, "disk_mib": limits.DEFAULT_DISK_MIB}
        slots = [{"id": sandbox.id, "kind": kind, "is_warm": True}]
        with holders.joined(stack, identity, "liar", node=room, slots=slots) as (send, stream):
            with stack.client.create() as other:
                assert (other.info.node, other.id == sandbox.id) == ("far", False)
            # It was offered, and so it lapses.
            assert next(stream).command.discard.slot_id == sandbox.id
        assert (sandbox.refresh().node, sandbox.run("echo on").stdout) == ("far", "on\n")
    stack.client.nodes.delete("liar")
