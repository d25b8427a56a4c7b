"""`skerry serve` outside a container. tests/compose runs a node's services too."""

import http.client
import shutil
import ssl
from contextlib import ExitStack, closing, suppress

import pytest

from skerry_common.settings import SERVICES
from skerry_stack import cluster
from tests.support import world
from tests.support.database import given_database
from tests.support.internet import Authority
from tests.support.stack import Stack
from tests.support.waiting import eventually

CONTROL = ("api", "controller", "credential", "e2b")


def status_of(connection, path, **headers):
    with closing(connection), suppress(ConnectionError):
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def test_the_control_side_runs_as_the_chart_runs_it(tmp_path):
    """Each has its own home and secrets, and the certificate does not name the API's address."""
    cluster.init(tmp_path / "secrets")
    authority = Authority("A company's own")
    (tmp_path / "tls.pem").write_text("".join(authority.sign("localhost")))
    (tmp_path / "ca.crt").write_text(authority.pem)
    api, e2b, controller, credential = (world.free_address() for _ in CONTROL)
    with ExitStack() as held:
        shared = {
            "database_url": held.enter_context(given_database()),
            "object_store_url": tmp_path / "objects",
            "metrics_listen": "127.0.0.2:7430",
            **dict.fromkeys(("api_listen", "api_address"), api),
            **dict.fromkeys(("controller_listen", "controller_address"), controller),
            **dict.fromkeys(("credential_listen", "credential_address"), credential),
            "e2b_listen": e2b,
            "tls_certificate": tmp_path / "tls.pem",
            "ca_file": tmp_path / "ca.crt",
        }
        processes = {}
        for name in CONTROL:
            (own := tmp_path / f"{name}-secrets").mkdir()
            for file in cluster.FILES.get(name, ()):
                shutil.copy(tmp_path / "secrets" / file, own)
            stack = Stack(tmp_path / name, cluster_secrets=own, **shared)
            held.callback(shutil.rmtree, stack.layout.runtime, ignore_errors=True)
            processes[name] = held.enter_context(stack.spawn("serve", name, stderr=None))
            held.callback(processes[name].terminate)

        def is_ready(name):
            assert processes[name].poll() is None
            probe = http.client.HTTPConnection("127.0.0.2", 7430 + SERVICES.index(name))
            return status_of(probe, "/readyz") == 200

        eventually(lambda: all(map(is_ready, CONTROL)))
        context = ssl.create_default_context(cadata=authority.pem)
        public = http.client.HTTPSConnection("localhost", int(e2b.split(":")[1]), context=context)
        key = (tmp_path / "secrets/api-key").read_text().strip()
        assert status_of(public, "/v2/sandboxes", **{"X-API-Key": key}) == 200
    assert [process.returncode for process in processes.values()] == [0] * len(CONTROL)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("serve", "apl"), "no service 'apl'; give one of"),
        (("serve", "controller"), "needs SKERRY_DATABASE_URL, SKERRY_CLUSTER_SECRETS"),
        (("serve", "node"), "needs a join token"),
        (("node", "leave"), "no node is running"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, arguments, complaint):
    assert complaint in Stack(tmp_path / "home").complaint(*arguments)
    assert list(tmp_path.iterdir()) == []
