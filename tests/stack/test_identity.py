"""Two replicas of the control side, with TLS for clients and certificates that last seconds."""

import http.client
import json
import os
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from urllib.parse import urlsplit

import grpc
import pytest

from skerry import Client, errors
from skerry.internal.v1 import controller_pb2, controller_pb2_grpc
from skerry.v1.node_pb2 import Node
from skerry_common import certificates, renewal, tls
from skerry_services.credential.authority import after
from tests.support import holders, world
from tests.support.database import given_database
from tests.support.internet import Authority
from tests.support.stack import SKERRY, Stack
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

LIFETIME_SECONDS = 15
PRIVATE = Authority("A company's own")


def write_public_pair(folder):
    certificate, key = PRIVATE.sign("localhost")
    (folder / "public.key").write_text(key)
    (folder / "public.pem").write_text(certificate)
    return ssl.PEM_cert_to_DER_cert(certificate)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    subprocess.run([SKERRY, "cluster", "init", folder / "secrets"], check=True)
    (folder / "company.pem").write_text(PRIVATE.pem, "utf-16")
    write_public_pair(folder)
    return folder


@pytest.fixture(scope="module")
def replicas(folder):
    """The first address of each service takes connections and never answers."""
    with ExitStack() as held:
        silent = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()
        url = held.enter_context(given_database())
        stacks = [
            Stack(
                folder / name,
                database_url=url,
                cluster_secrets=folder / "secrets",
                controller_listen=world.free_address(),
                certificate_seconds=LIFETIME_SECONDS,
                tls_certificate=folder / "public.pem",
                tls_key=folder / "public.key",
                ca_file=folder / "company.pem",
            )
            for name in ("first", "second")
        ]
        addresses = {
            f"{service}_address": ",".join(
                [f"127.0.0.1:{silent[1]}"]
                + [each.env[f"SKERRY_{service.upper()}_LISTEN"] for each in stacks]
            )
            for service in ("controller", "credential")
        }
        for each in stacks:
            each.configure(**addresses)
            held.enter_context(each.running("--no-node"))
        yield stacks


@pytest.fixture(scope="module")
def control(replicas):
    return replicas[0]


@pytest.fixture(scope="module")
def node(control, folder):
    node = Stack(folder / "node", dataplane_listen=world.free_address(), node_name="Worker.rack-1")
    with ExitStack() as held:
        held.callback(node.destroy)
        node.ok("up", "--detach", "--join", "-", stdin=control.ok("node", "token").encode())
        yield node


def listens(stack):
    host, port = stack.env["SKERRY_CONTROLLER_LISTEN"].split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def leader(replicas):
    (found,) = eventually(lambda: list(filter(listens, replicas)))
    return found


def pids(*stacks):
    return [service["pid"] for each in stacks for service in each.status()["services"]]


def outcome(replicas, identity, method):
    """How a call with an empty request ends."""
    is_controllers = method.startswith(("Controller", "NodeStream", "Object"))
    name = "CONTROLLER" if is_controllers else "CREDENTIAL"
    address = leader(replicas).env[f"SKERRY_{name}_LISTEN"]
    with holders.dial(address, identity, getattr(tls, name)) as channel:
        pending = channel.unary_unary(f"/skerry.internal.v1.{method}").future(b"")
        return pending.code().name, pending.details()


def refusal(work, *arguments, **options):
    with pytest.raises(grpc.RpcError) as error:
        work(*arguments, **options)
    return error.value.details()


def secure(address):
    context = ssl.create_default_context(cadata=PRIVATE.pem)
    return closing(
        http.client.HTTPSConnection("localhost", int(address.split(":")[1]), context=context)
    )


def test_a_join_token_takes_only_a_free_name_and_only_as_often_as_it_says(control):
    tokens, keys = control.client.cluster, [certificates.new_key() for _ in range(2)]
    once, named = tokens.create_join_token(), tokens.create_join_token(node="b", reusable=True)
    first = holders.enrol(control, "a", once.token, keys)
    assert holders.enrol(control, "a", once.token, keys) == first
    assert "has been used" in refusal(holders.enrol, control, "b", once.token)
    assert "is for node b" in refusal(holders.enrol, control, "c", named.token)
    for taking in ([keys[0], certificates.new_key()], None):
        assert "another machine is node a" in refusal(holders.enrol, control, "A", keys=taking)
    for name in ("local", "*", "a b", ""):
        assert "cannot be named" in refusal(holders.enrol, control, name)
    assert {each.id: each.use_count for each in tokens.join_tokens()}[once.id] == 1
    control.ok("node", "token", "rm", named.id)
    assert "has been revoked" in refusal(holders.enrol, control, "b", named.token)
    control.ok("node", "rm", "a")
    assert "has been used" in refusal(holders.enrol, control, "a", once.token, keys)
    assert holders.enrol(control, "a") != first


def test_the_token_from_init_is_listed_and_stays_revoked(control, folder):
    line = (folder / "secrets/node-token").read_text()
    id = tls.Identity.parse(line, "").holder.record_id
    assert id in control.ok("node", "token", "ls")
    assert holders.enrol(control, "d", line) != holders.enrol(control, "e", line)
    control.client.cluster.revoke_join_token(id)
    control.kill("credential")
    eventually(lambda: control.service("credential")["state"] == "running")
    assert "has been revoked" in refusal(holders.enrol, control, "f", line)


def test_each_holder_may_call_only_what_is_its_own(replicas, control):
    holders.enrol(control, "g")
    node, gateway = tls.node_name("g"), tls.gateway_name("g")
    tokens = [tls.token_name(name) for name in (tls.API, tls.CONTROLLER, node, gateway)]
    names = [tls.API, tls.CONTROLLER, tls.CREDENTIAL, tls.JOIN, node, gateway, *tokens]
    names += [tls.node_name("local"), tls.gateway_name("local"), tls.token_name(tls.CREDENTIAL)]
    issued = {name: holders.issue(control, name) for name in names}
    expected = {
        "ControllerService/CollectGarbage": [tls.API],
        "ObjectService/GetObject": [node],
        "CredentialService/GetTokenKey": [tls.API],
        "LeaseService/RenewLease": [gateway],
        "EnrolmentService/Enrol": [tls.JOIN],
        "EnrolmentService/IssueCertificate": tokens,
    }
    for method, allowed in expected.items():
        said = {name: outcome(replicas, issued[name], method) for name in names}
        assert [n for n, (_, why) in said.items() if "may not call" not in why] == allowed, said
        assert "UNAVAILABLE" not in [code for code, _ in said.values()]


def test_a_node_that_is_removed_is_refused_though_its_certificates_last(replicas, control):
    holders.enrol(control, "h")
    node, gateway = (
        holders.issue(control, name("h")) for name in (tls.node_name, tls.gateway_name)
    )
    token = holders.issue(control, tls.token_name(tls.node_name("h")))
    with holders.joined(leader(replicas), node, "h") as (_, stream):
        # Not by `node rm`, which ends the stream in a way of its own.
        control.sql("DELETE FROM enrolments WHERE node = 'h'")
        assert list(stream) == []
    # Not even when the name has a new holder.
    holders.enrol(control, "h")
    for identity, method in (
        (node, "ObjectService/GetObject"),
        (node, "NodeStreamService/Leave"),
        (gateway, "LeaseService/RenewLease"),
        (token, "EnrolmentService/IssueCertificate"),
    ):
        assert "node h has been removed" in outcome(replicas, identity, method)[1]
    control.ok("node", "rm", "h")


def test_a_node_can_join_only_as_itself(replicas, control):
    holders.enrol(control, "i")
    identity = holders.issue(control, tls.node_name("i"))
    address = leader(replicas).env["SKERRY_CONTROLLER_LISTEN"]
    with holders.dial(address, identity, tls.CONTROLLER) as channel:
        join = controller_pb2_grpc.NodeStreamServiceStub(channel).Join
        for name, dataplane, cause in (
            ("j", "127.0.0.1:1", "not for a node named 'j'"),
            ("local", "127.0.0.1:1", "not for a node named 'local'"),
            ("i", "unix:/run/other.sock", "address is wrong"),
        ):
            hello = controller_pb2.Hello(node=Node(name=name), dataplane_address=dataplane)
            assert cause in refusal(list, join(iter([controller_pb2.JoinRequest(hello=hello)])))


def test_a_connection_does_not_outlast_its_certificate(control):
    identity = holders.authority_of(control).mint(tls.API, end=after(3))
    with holders.dial(control.env["SKERRY_CREDENTIAL_LISTEN"], identity, tls.CREDENTIAL) as channel:
        ask = channel.unary_unary("/skerry.internal.v1.CredentialService/GetTokenKey")
        assert ask(b"")
        assert "has expired; check" in eventually(lambda: ask.future(b"").details())


def test_a_mistake_in_joining_is_named(control, new_stack, folder, tmp_path):
    token, joining = control.ok("node", "token").strip(), new_stack()
    assert "not a whole token" in joining.complaint("up", "--join", token[:-9])
    assert token[99:130] not in joining.complaint("up", "--join", token[9:])
    assert "a service's" in joining.complaint("up", "--join", folder / "secrets/api-token")
    assert "controller_address" in joining.complaint("up", "--join", folder / "secrets/node-token")
    far = {"SKERRY_CONTROLLER_ADDRESS": "192.0.0.1:1"}
    assert "set dataplane_listen" in joining.complaint("up", "--join", token, env=far)
    assert "another SKERRY_HOME" in control.complaint("up", "--join", token)
    assert "is not empty" in joining.complaint("cluster", "init", folder / "secrets")


def test_the_master_key_is_rotated_with_no_restart(replicas, control, folder):
    def in_use():
        query = "SELECT substr(ciphertext, 1, 4) FROM {}"
        return control.sql(f"{query.format('secrets')} UNION {query.format('authority')}")

    secrets, before = folder / "secrets", pids(*replicas)
    control.client.secrets.set("early", "early-value", hosts="api.test")
    assert "cluster add-key" in control.complaint("secret", "rotate-key")
    # A key that no replica has.
    subprocess.run(["cp", "-r", secrets, folder / "astray"], check=True)
    control.ok("cluster", "add-key", folder / "astray")
    assert "every replica" in control.complaint("secret", "rotate-key", folder / "astray")
    assert list(json.loads((folder / "astray/master-key").read_text())["keys"]) == ["1", "2"]

    def have_the_file():
        copies = [each.layout.state("credential") / "master-key" for each in replicas]
        return {path.read_text() for path in copies} == {(secrets / "master-key").read_text()}

    control.ok("cluster", "add-key", secrets)
    eventually(have_the_file)
    control.client.secrets.set("between", "between-value", hosts="api.test")
    assert in_use() == r"\x00000001"
    control.ok("secret", "rotate-key", secrets)
    assert list(json.loads((secrets / "master-key").read_text())["keys"]) == ["2"]
    # The API takes the replicas in turn.
    for number in range(4):
        control.client.secrets.set(f"late{number}", "late-value", hosts="api.test")
    assert (in_use(), pids(*replicas)) == (r"\x00000002", before)


def test_clients_get_tls_and_a_new_certificate_with_no_restart(control, folder):
    url, key = control.credentials
    assert url == f"https://localhost:{control.address.split(':')[1]}"
    with pytest.raises(errors.UnavailableError, match="set SKERRY_CA_FILE"):
        Client(url, key).list()
    with pytest.raises(errors.UnavailableError):
        Client(url.replace("https", "http"), key).list()
    for address, path, headers in (
        (control.http_address, "/v1/sandboxes", {"Authorization": f"Bearer {key}"}),
        (control.e2b_address, "/v2/sandboxes", {"X-API-Key": key}),
    ):
        with secure(address) as connection:
            connection.request("GET", path, headers=headers)
            assert connection.getresponse().status == 200

    def shown(address):
        context = ssl.create_default_context(cadata=PRIVATE.pem)
        context.set_alpn_protocols(["h2", "http/1.1"])
        with (
            socket.create_connection(address.split(":")) as plain,
            context.wrap_socket(plain, server_hostname="localhost") as connection,
        ):
            return connection.getpeercert(binary_form=True)

    before, new = pids(control), write_public_pair(folder)
    listeners = (
        control.address,
        control.http_address,
        control.preview_address,
        control.e2b_address,
    )
    eventually(lambda: set(map(shown, listeners)) == {new})
    assert pids(control) == before


def test_a_service_runs_alone_with_only_its_own_files(control, folder, tmp_path):
    for name in ("api-token", "api-key"):
        (tmp_path / name).write_bytes((folder / "secrets" / name).read_bytes())
    alone = Stack(tmp_path / "no-home", cluster_secrets=tmp_path)
    shared = ("SKERRY_DATABASE_URL", "SKERRY_CONTROLLER_ADDRESS", "SKERRY_CREDENTIAL_ADDRESS")
    env = os.environ | alone.env | {name: control.env[name] for name in shared}
    with subprocess.Popen([sys.executable, "-m", "skerry_services.api"], env=env) as api:
        try:
            with alone.channel() as channel:
                grpc.channel_ready_future(channel).result(90)
            with Client(alone.address, (tmp_path / "api-key").read_text()) as client:
                assert holders.enrol(control, "k", client.cluster.create_join_token().token)
        finally:
            api.terminate()
    assert (api.returncode, alone.home.exists()) == (0, False)


def test_work_goes_on_while_every_certificate_expires(replicas, control, node):
    control.client.secrets.set("leased", "leased-value", hosts="api.test")
    before = pids(*replicas, node)
    with control.client.create() as sandbox:
        assert sandbox.info.node == "worker.rack-1"
        waiting = sandbox.start("echo before; read line; echo $line", stdin=True)
        output = waiting.output()
        assert next(output).data == b"before\n"
        expiry = time.time() + LIFETIME_SECONDS + 1
        eventually(lambda: sandbox.run("echo on").stdout != "on\n" or time.time() > expiry)
        assert time.time() > expiry
        waiting.write("after\n")
        assert next(output).data == b"after\n"
        # Each of these crosses another connection.
        sandbox.attach_secrets("leased")
        sandbox.checkpoint(disk_only=True)
        sandbox.run("getent hosts refused.test")
        eventually(lambda: control.client.audit.list(sandbox=sandbox.id, kinds="deny"))
        sandbox.start("python3 -m http.server 8000")
        link = sandbox.ports.preview(8000)

        def visit():
            with secure(control.preview_address) as connection:
                host = urlsplit(link.origin).netloc
                connection.request(
                    "GET", "/", headers={"Host": host, "Skerry-Preview-Token": link.token}
                )
                return connection.getresponse().status

        eventually(lambda: visit() == 200)
        assert link.origin.startswith("https://")
    assert pids(*replicas, node) == before
    assert (node.layout.logs / "vm.log").read_text().count("joined the controller") == 1


def test_the_standby_takes_over_and_the_node_finds_it(replicas, node):
    first = leader(replicas)
    (second,) = set(replicas) - {first}
    with first.client.create() as sandbox:
        first.kill("controller")
        eventually(lambda: listens(second))
        sandbox.pause()
        assert sandbox.run("echo on").stdout == "on\n"
    eventually(lambda: first.service("controller")["state"] == "running")
    assert not listens(first)


def test_a_node_takes_up_a_new_authority_as_it_runs(replicas, control, node, folder):
    before = pids(node)
    with control.client.create() as sandbox:
        for each in replicas:
            each.ok("down")
        control.ok("cluster", "replace-authority", folder / "secrets")
        control.ok("up", "--detach", "--no-node")
        node.ok("up", "--join", control.ok("node", "token"))
        eventually(lambda: control.client.nodes.get("worker.rack-1").connected)
        eventually(lambda: control.skerry("exec", sandbox.id, "--", "true").returncode == 0)
    assert pids(node) == before


def test_a_node_that_was_off_for_longer_than_its_certificates_last_needs_no_token(control, node):
    node.ok("down")
    signer = holders.authority_of(control)
    for service in ("vm", "volume", "dataplane", "gateway"):
        kept = renewal.last(node.layout, service)()
        expired = signer.mint(kept.holder.name, kept.holder.record_id, after(-60))
        stale = replace(kept, certificate=expired.certificate, key=expired.key)
        (node.layout.state(service) / "certificate").write_bytes(stale.serialize())
    node.ok("up", "--detach")
    with control.client.create() as sandbox:
        assert sandbox.run("echo on").stdout == "on\n"
