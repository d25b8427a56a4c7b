"""Two control sides and three nodes. Each node has a network namespace, and a link of its own."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from benchmarks.namespaces import HERE, new_namespace
from tests.support import world
from tests.support.stack import SKERRY, Stack
from tests.support.waiting import eventually

CONTROL_ADDRESSES = ("10.90.0.1", "10.90.0.2")
NODE_MEMORY_MIB = 3072
_INSIDE = "10.90.0.0/16"
_CUT = f"""
table ip cut {{
    chain in {{ type filter hook input priority 0; ip saddr {_INSIDE} drop; }}
    chain out {{ type filter hook output priority 0; ip daddr {_INSIDE} drop; }}
}}
"""


class Node(Stack):
    def __init__(self, folder, number, namespace, **settings):
        self.name, self.namespace = f"worker-{number}", namespace
        self.ip, link = f"10.90.{number}.2", f"worker{number}"
        HERE.ip(
            f"link add {link} type veth peer name eth0 netns {namespace.path}",
            f"address add 10.90.{number}.1/24 dev {link}",
            f"link set {link} up",
        )
        namespace.ip(
            f"address add {self.ip}/24 dev eth0",
            "link set eth0 up",
            f"route add default via 10.90.{number}.1",
        )
        command = ("nsenter", f"--net={namespace.path}", SKERRY)
        own = {"node_name": self.name, "dataplane_listen": f"{self.ip}:7422"}
        super().__init__(
            folder / self.name, command, node_memory_mib=NODE_MEMORY_MIB, **own, **settings
        )

    @contextmanager
    def cut_off(self):
        """From the control side, in silence. It still reaches the internet."""
        self._nft(_CUT)
        try:
            yield
        finally:
            self._nft("delete table ip cut")

    def _nft(self, rules):
        with self.namespace.entered():
            subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)


class Cluster:
    def __init__(self, controls, nodes):
        self.controls = controls
        self.nodes = {node.name: node for node in nodes}
        self.client = controls[0].client

    def leader(self):
        """Only the leading controller listens."""

        def find():
            for control, ip in zip(self.controls, CONTROL_ADDRESSES, strict=True):
                with suppress(ConnectionRefusedError), socket.create_connection((ip, 7421)):
                    return control
            return None

        return eventually(find)

    def wait_until_whole(self):
        def connected():
            return {node.name for node in self.client.nodes.list() if node.connected}

        eventually(lambda: connected() == set(self.nodes))

    def create_on(self, name, **options):
        """Whatever lands elsewhere is kept meanwhile, and makes that node the emptiest."""
        with ExitStack() as strays:
            for _ in range(12):
                sandbox = self.client.create(**options)
                if sandbox.info.node == name:
                    return sandbox
                strays.enter_context(sandbox)
        raise AssertionError(f"nothing is placed on {name}")


def each_at_once(action, stacks):
    with ThreadPoolExecutor() as pool:
        list(pool.map(action, stacks))


@contextmanager
def running(folder, internet, database_url, s3, bucket):
    secrets = folder / "secrets"
    subprocess.run([SKERRY, "cluster", "init", secrets], check=True, capture_output=True)
    addresses = {
        "controller_address": ",".join(f"{ip}:7421" for ip in CONTROL_ADDRESSES),
        "credential_address": ",".join(f"{ip}:7423" for ip in CONTROL_ADDRESSES),
    }
    shared = {"database_url": database_url, "object_store_url": f"s3://{bucket}/skerry"}
    # The site writes to the nodes long after they have gone, and the ICMP errors that would answer
    # it would count as contact in some later test.
    world.ip("route", "replace", "blackhole", _INSIDE)
    with ExitStack() as held:
        controls, nodes = [], []
        for ip in CONTROL_ADDRESSES:
            world.ip("address", "add", f"{ip}/32", "dev", "lo")
            held.callback(world.ip, "address", "del", f"{ip}/32", "dev", "lo")
            own = {"controller_listen": f"{ip}:7421", "credential_listen": f"{ip}:7423"}
            controls.append(
                Stack(folder / ip, cluster_secrets=secrets, **own, **shared, **addresses)
            )
            controls[-1].env |= s3.env
            held.callback(controls[-1].destroy)
        for number in (1, 2, 3):
            namespace = held.enter_context(new_namespace())
            nodes.append(Node(folder, number, namespace, internet=internet, **addresses))
        held.callback(each_at_once, Stack.destroy, nodes)
        each_at_once(lambda control: control.ok("up", "--detach", "--no-node"), controls)
        token = controls[0].ok("node", "token", "--reusable").strip()
        each_at_once(lambda node: node.ok("up", "--detach", "--join", token), nodes)
        yield Cluster(controls, nodes)
