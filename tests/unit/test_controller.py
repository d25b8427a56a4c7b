from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.errors import SkerryError
from skerry.internal.v1.controller_pb2 import SandboxReport
from skerry_services.controller import placement, resync
from skerry_services.controller.placement import Candidate, for_template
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
NODE = Candidate(
    "a", 4, 4096, 10_000, free_memory_mib=1024, templates={"base": 1024}, fingerprint=""
)


def choose(spec, nodes):
    return placement.choose(spec, for_template(spec, nodes))


@pytest.mark.parametrize(
    ("nodes", "reason", "named"),
    [
        ([], "NO_NODE", "skerry status"),
        ([replace(NODE, templates={"x": 1, "y": 1})], "TEMPLATE_NOT_FOUND", "x, y"),
        ([replace(NODE, templates={"base": 4096})], "OUT_OF_LIMITS", "at least 4096"),
        ([replace(NODE, vcpus=1)], "NO_NODE_FITS", "vcpus=2; ask for at most 1"),
        ([replace(NODE, disk_mib=2000)], "NO_NODE_FITS", "disk_mib=2048"),
        ([replace(NODE, free_memory_mib=511)], "NO_CAPACITY", "the most is 511"),
    ],
)
def test_placement_says_why_no_node_will_do(nodes, reason, named):
    with pytest.raises(SkerryError, match=named) as error:
        choose(SPEC, nodes)
    assert error.value.reason == reason


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 1024), st.booleans())))
def test_placement_takes_the_freest_node_that_fits(shapes):
    nodes = [
        replace(
            NODE,
            name=f"{n}",
            vcpus=vcpus,
            free_memory_mib=free,
            templates={"base": 1} if has else {},
        )
        for n, (vcpus, free, has) in enumerate(shapes)
    ]
    fitting = [n for n in nodes if n.vcpus >= 2 and n.free_memory_mib >= 512 and n.templates]
    if fitting:
        chosen = choose(SPEC, nodes)
        assert chosen in fitting
        assert chosen.free_memory_mib == max(node.free_memory_mib for node in fitting)
    else:
        with pytest.raises(SkerryError):
            choose(SPEC, nodes)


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
