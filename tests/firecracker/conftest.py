import shlex

import pytest

from tests.support import assets, world
from tests.support.kvm_host import must, open_kvm_host, with_env
from tests.support.stack import Stack

# Journeys of the stack tier that take ten times as long here. A mark on one would hold there too.
LONG_HERE = {
    "test_a_policy_is_replaced_while_the_sandbox_runs",
    "test_a_process_keeps_its_count_pid_and_open_file_through_everything",
    "test_a_reader_notices_nothing_but_a_pause",
    "test_many_commands_run_at_once",
    "test_the_secret_is_nowhere_in_the_guests_memory_or_disk",
}


def pytest_itemcollected(item):
    if item.name in LONG_HERE:
        item.add_marker(pytest.mark.long)
    # The first of them also waits for the host and its node to start.
    item.add_marker(pytest.mark.timeout(1500))


@pytest.fixture(scope="session")
async def kvm_host(tmp_path_factory):
    async with open_kvm_host(tmp_path_factory.mktemp("kvm-host")) as host:
        yield host


@pytest.fixture(scope="session")
async def on_node(kvm_host, internet):
    """Runs `skerry` on the machine where KVM works. It is left to choose its own VMM."""
    address = f"{kvm_host.address}:7422"

    roots = f"{kvm_host.scratch}/roots.pem"
    await must(kvm_host, f"echo {shlex.quote(internet.authority.pem)} >{roots}")

    async def on_node(arguments):
        line = with_env(
            f"{kvm_host.python} -m skerry.cli {arguments}",
            SKERRY_HOME=f"{kvm_host.scratch}/node",
            SKERRY_CACHE_DIR=kvm_host.cache,
            SKERRY_FIRECRACKER_DIR=f"{kvm_host.cache}/{assets.firecracker().name}",
            SKERRY_DATAPLANE_LISTEN=address,
            SKERRY_NODE_VCPUS=2,
            SKERRY_WARM_SLOTS=0,
            SKERRY_SPARE_VMMS=0,
            SKERRY_NODE_MEMORY_MIB=16384,
            SKERRY_EGRESS_RESOLVER=internet.settings["egress_resolver"],
            SSL_CERT_FILE=roots,
        )
        return await must(kvm_host, line)

    return on_node


@pytest.fixture(scope="module")
async def stack(tmp_path_factory, kvm_host, on_node, internet):
    """The control side runs here. Its own node is drained, so every create goes to the other."""
    listen = world.free_address(kvm_host.world_address)
    stack = Stack(
        tmp_path_factory.mktemp("control"),
        internet=internet,
        controller_listen=listen,
    )
    with stack.running():
        # This puts the template in the object store, which would take minutes under emulation.
        with stack.client.create() as first:
            first.checkpoint()
        stack.client.nodes.drain("local")
        token = stack.ok("node", "token", "--name", "kvm").strip()
        try:
            await on_node(f"up --detach --join {token}")
            yield stack
        finally:
            await on_node("down --force")


@pytest.fixture
def restart(on_node):
    async def restart():
        await on_node("down")
        await on_node("up --detach")

    return restart


@pytest.fixture
def find_in_vm(kvm_host):
    """Says which of a sandbox's memory and disk hold a text."""

    async def find(id, text):
        search = (
            f"{kvm_host.python} {kvm_host.checkout}/tests/support/search.py {shlex.quote(text)}"
        )
        pid = f"$(cat /sys/fs/cgroup/{{,pids/}}skerry-*/{id}/cgroup.procs 2>/dev/null | head -1)"
        disk = f"{kvm_host.scratch}/node/pool/disks/{id}/disk"
        return set((await must(kvm_host, f"{search} {pid} {disk}")).split())

    return find


@pytest.fixture(scope="module")
def sandbox(stack):
    with stack.client.create(env={"FROM_SANDBOX": "yes"}) as sandbox:
        yield sandbox
