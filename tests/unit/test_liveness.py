"""The timing on which it rests that two copies of a sandbox never act at once."""

import asyncio
import time

from hypothesis import given
from hypothesis import strategies as st

from skerry_gateway.fence import Fence
from skerry_services.controller.liveness import LOST_SECONDS, Liveness, lease_end

seconds = st.integers(0, 60_000).map(lambda ms: ms / 1000)
skews = st.integers(-(10**6), 10**6)


@given(skew=skews, delay=seconds, unconfirmed=seconds, later=seconds)
def test_a_lease_has_ended_before_its_node_is_lost(skew, delay, unconfirmed, later):
    liveness, arrived = Liveness(), 100 + delay
    liveness.hear("a", arrived)
    end = lease_end(100 + skew, arrived, arrived - unconfirmed) - skew
    assert not liveness.silent(arrived + later) or end < arrived + later


@given(skew=skews, delay=seconds, unaware=seconds, later=seconds)
def test_a_replaced_leaders_leases_end_before_its_successor_loses_a_node(
    skew, delay, unaware, later
):
    successor, replaced = Liveness(), 100
    successor.expect(["a"], replaced)
    arrived = replaced + unaware
    end = lease_end(arrived - delay + skew, arrived, led_time=replaced) - skew
    assert not successor.silent(replaced + later) or end < replaced + later


def test_a_silent_node_is_first_doubted_and_then_lost():
    liveness = Liveness()
    liveness.expect(["a", "b"], 0)
    liveness.hear("b", 20)
    assert (liveness.doubtful(24), liveness.silent(24)) == ({"a"}, [])
    assert liveness.silent(LOST_SECONDS) == ["a"]


def test_the_first_node_back_from_a_general_silence_is_not_given_the_others_sandboxes():
    liveness = Liveness()
    liveness.expect(["a", "b"], 0)
    assert liveness.may_restore(30)
    for name in liveness.silent(30):
        liveness.forget(name)
    liveness.hear("a", 100)
    assert [liveness.may_restore(now) for now in (101, 111)] == [False, True]


async def test_the_fence_closes_by_itself_and_a_restart_does_not_change_when(tmp_path):
    fence, changed = Fence(tmp_path / "lease"), asyncio.Event()
    fence.extend(time.monotonic() - 1)
    assert fence.is_closed
    fence.extend(time.monotonic() + 0.05)
    assert not fence.is_closed
    fence.on_change = changed.set
    await changed.wait()
    assert (fence.is_closed, Fence(tmp_path / "lease").is_closed) == (True, True)
    fence.extend(time.monotonic() + 600)
    assert (fence.is_closed, Fence(tmp_path / "lease").is_closed) == (False, False)
