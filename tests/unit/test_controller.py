from types import SimpleNamespace

from skerry.internal.v1.controller_pb2 import SandboxReport
from skerry_services.controller import resync
from skerry_store.lifecycle import State
from skerry_store.sandboxes import Spec
from skerry_store.timers import Timers

SPEC = Spec(
    None,
    "base",
    vcpus=2,
    memory_mib=512,
    disk_mib=2048,
    env={},
    labels={},
    allow=[],
    deny=[],
    secrets=[],
    checkpoint=None,
    timers=Timers(),
)


def test_a_resync_finds_the_dead_and_the_stale_and_leaves_the_rest():
    def recorded(id, state=State.RUNNING):
        return SimpleNamespace(id=id, state=state, generation=2)

    differences = resync.compare(
        [
            *map(recorded, ("well", "missing", "crashed", "outdated")),
            recorded("starting", State.CREATING),
            recorded("failed", State.FAILED),
        ],
        [
            SandboxReport(sandbox_id="well", generation=2),
            SandboxReport(sandbox_id="crashed", generation=2, failure="it panicked"),
            SandboxReport(sandbox_id="outdated", generation=1),
            SandboxReport(sandbox_id="failed", generation=2, failure="long ago"),
            SandboxReport(sandbox_id="unknown", generation=1),
        ],
    )
    died = {sandbox.id: cause for sandbox, cause in differences.died}
    assert died == {"missing": resync.LOST, "crashed": "it panicked", "outdated": resync.LOST}
    assert differences.stale == ["unknown"]
