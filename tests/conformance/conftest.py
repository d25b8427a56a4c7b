import os

import pytest

from skerry_common.settings import Settings
from skerry_dataplane.vmm.driver import Shape
from skerry_stack.rig import open_rig
from tests.support import assets

# The Firecracker tier runs this folder again, with the other value, where KVM works.
VMM = os.environ.get("CONFORMANCE_VMM", "qemu")
DISK_MIB_PER_SECOND = 8


@pytest.fixture(scope="module")
async def rig(tmp_path_factory):
    settings = Settings(cache_dir=assets.CACHE, disk_mib_per_second=DISK_MIB_PER_SECOND)
    async with open_rig(tmp_path_factory.mktemp("rig"), settings, assets.installation(VMM)) as rig:
        yield rig


@pytest.fixture(scope="module")
async def snapshot(rig):
    """Of a guest with a file on disk, a file in memory, and a process that counts."""
    id = await rig.boot(Shape(vcpus=1, memory_mib=256))
    _, exit = await rig.run(
        id,
        "echo on-disk >/root/disk; echo in-memory >/dev/shm/memory; mkfifo /run/ask /run/answer;"
        "(n=0; while read -r </run/ask; do echo $((++n)) >/run/answer; done) &",
    )
    assert exit.code == 0
    snapshot_id = await rig.snapshot(id)
    await rig.delete(id)
    return snapshot_id


@pytest.fixture
async def restore(rig):
    restored = []

    async def restore(snapshot_id, disk_mib=None):
        restored.append(rig.machines.get(await rig.restore(snapshot_id, disk_mib)))
        return restored[-1]

    yield restore
    consoles = "".join(each.console.text() for each in restored if not each.ended.done())
    for machine in restored:
        await rig.delete(machine.id)
    # The console is slow, and the agent answers nothing while it writes there.
    assert "Traceback" not in consoles


@pytest.fixture
async def machine(restore, snapshot):
    return await restore(snapshot)


@pytest.fixture
async def unstarted(rig, snapshot):
    """The id of a machine that has only its namespace and its disk."""
    id = await rig.provision(rig.layout.snapshot(snapshot))
    yield id
    await rig.delete(id)


@pytest.fixture(scope="class")
async def specimen(rig, snapshot):
    id = await rig.restore(snapshot)
    yield rig.machines.get(id)
    await rig.delete(id)


@pytest.fixture
def sh(rig):
    async def sh(machine, line):
        output, exit = await rig.run(machine.id, line)
        assert exit.code == 0, output
        return output.decode().strip()

    return sh
