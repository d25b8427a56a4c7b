import asyncio

import pytest

from skerry_services.vm.lanes import Lanes


async def enter(lanes, entered, name, until=None):
    async with lanes.taken():
        entered.append(name)
        if until:
            await until.wait()


async def test_work_waits_for_a_lane_in_the_order_that_it_came():
    lanes, entered, done = Lanes(2, patience_seconds=600), [], asyncio.Event()
    tasks = [asyncio.create_task(enter(lanes, entered, name, done)) for name in "abcd"]
    for _ in range(10):
        await asyncio.sleep(0)
    assert entered == ["a", "b"]
    done.set()
    await asyncio.gather(*tasks)
    assert entered == ["a", "b", "c", "d"]


async def test_a_lane_is_freed_once_by_work_that_fails_or_never_ends():
    lanes, entered = Lanes(1, patience_seconds=0.01), []
    with pytest.raises(KeyError):
        async with lanes.taken():
            raise KeyError
    async with lanes.taken():
        await enter(lanes, entered, "passed")
    await asyncio.sleep(0.02)
    assert (entered, lanes._free._value) == (["passed"], 1)
