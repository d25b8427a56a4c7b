import asyncio
import itertools

import pytest

from skerry.v1.process_pb2 import ProcessEvent
from skerry_dataplane.joining import joined


async def test_only_neighbours_on_one_stream_are_joined_and_an_error_comes_last():
    async def events():
        yield ProcessEvent(start={"pid": 1})
        yield ProcessEvent(offset=0, stdout=b"a")
        yield ProcessEvent(offset=1, stdout=b"b")
        yield ProcessEvent(offset=2, stderr=b"c")
        yield ProcessEvent(offset=9, stderr=b"after a gap")
        raise KeyError

    stream = joined(events())
    assert [await anext(stream) for _ in range(4)] == [
        ProcessEvent(start={"pid": 1}),
        ProcessEvent(offset=0, stdout=b"ab"),
        ProcessEvent(offset=2, stderr=b"c"),
        ProcessEvent(offset=9, stderr=b"after a gap"),
    ]
    with pytest.raises(KeyError):
        await anext(stream)


async def test_it_reads_only_so_far_ahead_and_closes_its_source():
    offsets, closed = itertools.count(step=1 << 16), asyncio.Event()

    async def endless():
        try:
            for offset in offsets:
                yield ProcessEvent(offset=offset, stdout=bytes(1 << 16))
        finally:
            closed.set()

    stream = joined(endless())
    assert len((await anext(stream)).stdout) == 512 << 10
    for _ in range(100):
        await asyncio.sleep(0)
    await stream.aclose()
    assert closed.is_set()
    assert next(offsets) == 1 << 20
