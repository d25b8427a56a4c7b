"""A second node joins over mutual TLS. The Firecracker tier does the same from another kernel."""

import json

import grpc
import pytest

from skerry import errors
from skerry.internal.v1 import controller_pb2, controller_pb2_grpc
from skerry.v1 import process_pb2, process_pb2_grpc
from skerry.v1.node_pb2 import Node
from skerry_common import tls
from skerry_common.layout import Layout
from skerry_stack import authority
from tests.support import world
from tests.support.counter import Counter
from tests.support.stack import Stack
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def node(stack, tmp_path_factory):
    """It claims the most memory, so every create goes to it."""
    folder = tmp_path_factory.mktemp("node")
    stack.ok("node", "add", "far", "--output", folder / "far.json")
    node = Stack(folder / "home", dataplane_listen=world.free_address(), node_memory_mib=10**7)
    with node.running("--join", folder / "far.json"):
        yield node
    eventually(lambda: not next(n for n in stack.client.nodes() if n.name == "far").connected)


def dial(address, identity, peer):
    credentials = identity.channel_credentials()
    return grpc.secure_channel(address, credentials, [("grpc.ssl_target_name_override", peer)])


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


def test_a_node_that_stops_hands_what_it_runs_to_another(stack, node):
    with stack.client.create() as sandbox:
        counter = Counter.start(sandbox)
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


def test_only_the_api_may_call_a_data_plane(stack, node, tmp_path):
    address, name = node.env["SKERRY_DATAPLANE_LISTEN"], tls.node_name("far")
    api = authority.issue(stack.layout, tls.API)
    forged = authority.issue(Layout(tmp_path), tls.API)
    channels = {
        "the API": dial(address, api, name),
        "another node": dial(address, authority.issue(stack.layout, tls.node_name("near")), name),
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


@pytest.mark.parametrize(
    ("holder", "claimed", "address", "code"),
    [
        (tls.node_name("near"), "far", "127.0.0.1:1", "PERMISSION_DENIED"),
        (tls.node_name("local"), "local", "127.0.0.1:1", "PERMISSION_DENIED"),
        (tls.API, "near", "127.0.0.1:1", "PERMISSION_DENIED"),
        (tls.node_name("near"), "near", "unix:/run/other.sock", "INVALID_ARGUMENT"),
    ],
)
def test_a_node_can_join_only_as_itself(stack, holder, claimed, address, code):
    hello = controller_pb2.Hello(node=Node(name=claimed), dataplane_address=address)
    identity = authority.issue(stack.layout, holder)
    with dial(stack.env["SKERRY_CONTROLLER_LISTEN"], identity, tls.CONTROLLER) as channel:
        join = controller_pb2_grpc.NodeStreamServiceStub(channel).Join
        assert refusal(join(iter([controller_pb2.JoinRequest(hello=hello)]))) == code


def test_a_wrong_join_file_or_home_is_named(stack, node, new_stack, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"node": "far"}))
    assert "skerry node add" in new_stack().complaint("up", "--join", tmp_path / "bad.json")
    assert "cannot be named 'local'" in stack.complaint(
        "node", "add", "local", "-o", tmp_path / "x"
    )
    stack.ok("node", "add", "afar", "-o", tmp_path / "afar.json", "--controller", "192.0.0.1:1")
    joining = new_stack()
    assert "set dataplane_listen" in joining.complaint("up", "--join", tmp_path / "afar.json")
    joining.layout.state("controller").mkdir(parents=True)
    assert "another SKERRY_HOME" in joining.complaint("up", "--join", node.layout.joined)
