"""Secrets across two nodes. The second is remote, and goes out through a company's proxy."""

import ssl
import subprocess
from contextlib import contextmanager
from urllib.parse import quote

import grpc
import pytest

from skerry.internal.v1 import credential_pb2, credential_pb2_grpc
from skerry.v1.audit_pb2 import AuditRecord
from skerry_common import tls
from tests.support import holders, world
from tests.support import internet as net
from tests.support.clients import begin, is_closed, request, stand_in
from tests.support.search import memory_holds
from tests.support.stack import Stack
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

NEAR_ONLY = "only-for-the-near-node"


@pytest.fixture(scope="module")
def near(stack):
    stack.client.secrets.set("shared", "shared-value", hosts="api.test")
    stack.client.secrets.set(
        "limited", "limited-value", hosts="shop.test", rate=(5, 3600), sandbox_rate=(3, 3600)
    )
    with stand_in(stack, allow="*.test", secrets="shared,limited") as client:
        stack.client.secrets.set("own", NEAR_ONLY, hosts="own.test", sandbox=client.sandbox.id)
        yield client
    for name in ("shared", "limited"):
        stack.client.secrets.delete(name)


@pytest.fixture(scope="module")
def node(stack, internet, near, tmp_path_factory):
    """It claims the most memory, so every later create goes to it."""
    folder = tmp_path_factory.mktemp("node")
    (folder / "token").write_text(stack.ok("node", "token"), "utf-16")
    # As Windows exports it.
    (folder / "company.cer").write_bytes(ssl.PEM_cert_to_DER_cert(internet.proxy_authority.pem))
    node = Stack(
        folder / "home",
        internet=internet,
        dataplane_listen=world.free_address(),
        node_name="proxied",
        node_memory_mib=10**7,
        egress_proxy=f"http://{quote(net.PROXY_LOGIN, safe=':')}@{net.PROXY}:{net.PROXY_PORT}",
        egress_ca_file=folder / "company.cer",
    )
    with node.running("--join", folder / "token"):
        yield node
    eventually(
        lambda: not next(n for n in stack.client.nodes.list() if n.name == "proxied").connected
    )


@pytest.fixture(scope="module")
def far(stack, node):
    allow = ["*.test", "tcp://db.test:22"]
    with stand_in(stack, node, allow=allow, secrets=["shared", "limited"]) as client:
        yield client


@contextmanager
def cut_off(address):
    """In the sealed world's own firewall, drops whatever goes to that port."""
    rule = f"type filter hook input priority 0; tcp dport {address.split(':')[1]} drop;"
    subprocess.run(["nft", f"table inet cut {{ chain c {{ {rule} }}; }}"], check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete table inet cut"], check=True)


def test_traffic_is_chained_through_the_proxy_but_for_the_internal_ranges(far, internet):
    assert far.get("https://api.test/").status == 200
    assert internet.site.seen[-1].headers["authorization"] == "Bearer shared-value"
    assert far.get("http://api.test/plain").status == 200
    with far.connect("db.test", net.BANNER_PORT, tls=False) as sock:
        assert sock.recv(100) == net.BANNER
    assert far.get("https://intranet.test/").status == 200
    assert far.get("https://private.test/").status == far.get("https://api.example/").status == 403
    assert internet.proxied == [
        "CONNECT api.test:443",
        "GET http://api.test:80/plain",
        "CONNECT db.test:22",
    ]


def test_rates_hold_across_nodes(near, far):
    statuses = [client.get("https://shop.test/").status for client in (near,) * 4 + (far,) * 3]
    assert statuses == [200, 200, 200, 429, 200, 200, 429]


def test_a_node_is_given_only_the_secrets_of_its_own_sandboxes(stack, node, near, far):
    assert near.get("https://own.test/").status == far.get("https://api.test/").status == 200
    gateways = [each.service("gateway")["pid"] for each in (stack, node)]
    assert [memory_holds(pid, NEAR_ONLY) for pid in gateways] == [True, False]

    @contextmanager
    def as_holder_of(name):
        address = stack.env["SKERRY_CREDENTIAL_LISTEN"]
        with holders.dial(address, holders.issue(stack, name), tls.CREDENTIAL) as way:
            yield credential_pb2_grpc.LeaseServiceStub(way)

    renewal = credential_pb2.RenewLeaseRequest(sandbox_ids=[near.sandbox.id, far.sandbox.id])
    with as_holder_of(tls.gateway_name("proxied")) as leases:
        lease = leases.RenewLease(renewal)
        assert (list(lease.grants), NEAR_ONLY in str(lease)) == ([far.sandbox.id], False)
        use = credential_pb2.TakeUseRequest(
            sandbox_id=near.sandbox.id, secret_ids=[lease.secrets[0].id]
        )
        assert leases.TakeUse.future(use).code() == grpc.StatusCode.PERMISSION_DENIED
        forged = [
            AuditRecord(kind=AuditRecord.KIND_ALLOW, sandbox=near.sandbox.id, host="forged.test"),
            AuditRecord(
                kind=AuditRecord.KIND_SECRET_SET, sandbox=far.sandbox.id, host="forged.test"
            ),
        ]
        leases.AppendAudit(credential_pb2.AppendAuditRequest(batch_id="1", records=forged))
        assert stack.client.audit.list(host="forged.test") == []
    for name in (tls.node_name("proxied"), tls.gateway_name(tls.LOCAL_NODE), tls.API):
        with as_holder_of(name) as leases:
            assert leases.RenewLease.future(renewal).code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_node_that_is_cut_off_loses_its_secrets_when_the_lease_lapses(stack, near, far):
    with far.connect("api.test") as streaming, cut_off(stack.env["SKERRY_CREDENTIAL_LISTEN"]):
        assert begin(streaming, request("api.test", "/events")).status == 200
        assert is_closed(streaming)
        answer = far.get("https://api.test/")
        assert (answer.status, "no lease" in answer.text) == (503, True)
        assert (
            far.get("https://meanwhile.test/").status == near.get("https://api.test/").status == 200
        )
    eventually(lambda: far.get("https://api.test/").status == 200)
    eventually(lambda: stack.client.audit.list(host="meanwhile.test"))


def test_where_only_the_proxy_can_resolve_no_lookup_leaves_the_node(stack, node, internet):
    node.ok("down", "--force")
    node.configure(egress_resolver="proxy")
    node.ok("up", "--detach")
    with (
        stand_in(stack, node, allow=["api.test", "tcp://db.test:22"]) as client,
        internet.never_contacting(net.RESOLVER),
    ):
        assert client.get("https://api.test/").text == "hello from api.test\n"
        assert client.get("https://other.test/").status == 403
        with client.connect("db.test", net.BANNER_PORT, tls=False) as sock:
            assert sock.recv(100) == net.BANNER
