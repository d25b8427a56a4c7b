"""A real control side, with simulated hosts on real streams."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from benchmarks.simulated_hosts import POOLED, Host, describe
from skerry import Idle, errors
from skerry.internal.v1.common_pb2 import DISK_PRESSURE_FULL, DISK_PRESSURE_LOW
from skerry.internal.v1.controller_pb2 import Load
from skerry_common import ids, tls
from tests.support import world
from tests.support.waiting import eventually


@pytest.mark.long
async def test_what_hosts_report_decides_where_a_sandbox_goes(new_stack):
    stack = new_stack(controller_listen=world.free_address())
    stack.ok("up", "--detach", "--no-node")
    token = tls.Identity.parse(stack.client.cluster.create_join_token(reusable=True).token, "it")
    hellos = [describe(number) for number in range(2)]
    del hellos[1].slots[:]
    small, large = map(Host, hellos)

    def place(memory_mib=1024):
        try:
            with stack.client.create(memory_mib=memory_mib) as sandbox:
                return sandbox.info.node
        except errors.ResourceExhaustedError as error:
            return error.reason

    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    async with AsyncExitStack() as held:
        for host in (small, large):
            await held.enter_async_context(host.joined(token))
            host.report(Load())
        await until(lambda: place() == "simulated-1")
        await until(lambda: [node.warm_slots for node in stack.client.nodes.list()] == [2, 0])
        assert await asyncio.to_thread(place, POOLED.shape.memory_mib) == "simulated-0"
        # The first's next time is worked out with the second's, and only the second's comes.
        lasting = await asyncio.to_thread(stack.client.create)
        await asyncio.to_thread(stack.client.create, idle=Idle(lifetime=2))
        await until(lambda: [each.id for each in stack.client.list()] == [lasting.id])
        assert stack.sql(f"SELECT due_time > now() FROM sandboxes WHERE id = '{lasting.id}'") == "t"
        await asyncio.to_thread(lasting.delete)

        large.report(Load(cpu_percent=90))
        await until(lambda: place() == "simulated-0")
        small.report(Load(disk_pressure=DISK_PRESSURE_LOW))
        await until(lambda: place() == "simulated-1")
        for host in (small, large):
            host.report(Load(disk_pressure=DISK_PRESSURE_FULL))
        await until(lambda: place() == "DISK_FULL")

        garbage = ids.new("snp")
        large.report(Load(snapshots_gained=[garbage]))
        await until(lambda: place() == "simulated-1")
        async with Host(describe(2)).joined(token):
            await until(lambda: large.pruned)
        assert (small.pruned, set(large.pruned)) == ([], {garbage})
