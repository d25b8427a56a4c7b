"""The two ways to a first output: through a stack's public API, and with no services at all."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass

from skerry import AsyncClient, AsyncSandbox, Trace
from skerry.errors import SkerryError
from skerry_common import ids
from skerry_common.tasks import all_settled
from skerry_dataplane import processes
from skerry_stack.bench.stacks import OwnStack
from skerry_stack.rig import Rig

_COMMAND = ["echo", "ready"]


def now_ms() -> float:
    return time.perf_counter() * 1000


@dataclass(frozen=True)
class Create:
    call_ms: float
    first_output_ms: float
    trace: Trace


@dataclass(frozen=True)
class Served:
    stack: OwnStack
    client: AsyncClient

    async def create(self) -> Create:
        """The sandbox is deleted after its first output."""
        started_ms = now_ms()
        async with await self.client.create() as sandbox:
            call_ms = now_ms() - started_ms
            first_output_ms = await first_output(sandbox) - started_ms
        return Create(call_ms, first_output_ms, await self.client.trace(sandbox.id))

    async def create_at_once(self, count: int) -> tuple[float, list[Trace | SkerryError]]:
        """Returns the time until the last was ready or had failed. None is deleted before that."""

        async def one() -> tuple[float, str | SkerryError]:
            try:
                sandbox = await made.enter_async_context(await self.client.create())
                return await first_output(sandbox), sandbox.id
            except SkerryError as error:
                return now_ms(), error

        async with AsyncExitStack() as made:
            started_ms = now_ms()
            outcomes = await asyncio.gather(*(one() for _ in range(count)))
        return max(ended_ms for ended_ms, _ in outcomes) - started_ms, [
            await self.client.trace(each) if isinstance(each, str) else each for _, each in outcomes
        ]

    async def warm_slots(self) -> int:
        return sum(node.warm_slots for node in await self.client.nodes.list())


@dataclass(frozen=True)
class Bare:
    rig: Rig
    snapshot_id: str

    async def restore_at_once(self, count: int) -> float:
        """Returns the time until the last had given its first output.

        Namespaces and disks are made before the clock starts, and no guest gets the wake call.
        Both favour this side.
        """

        async def one(id: str) -> None:
            async with self.rig.machines.restoring(id, self.snapshot_id) as machine:
                run = processes.run(machine, ids.new("prc"), {"argv": _COMMAND})
                async with aclosing(run) as events:
                    ready_ms.append(await _arrival_ms(event.stdout async for event in events))

        snapshot, ready_ms = self.rig.layout.snapshot(self.snapshot_id), list[float]()
        machines = [await self.rig.provision(snapshot) for _ in range(count)]
        started_ms = now_ms()
        await all_settled(*map(one, machines))
        await all_settled(*map(self.rig.delete, machines))
        return max(ready_ms) - started_ms


async def first_output(sandbox: AsyncSandbox) -> float:
    """Runs the command to its end, and returns when it was that its output came."""
    process = await sandbox.start(_COMMAND, stdin=False)
    async with aclosing(process.output()) as output:
        arrival_ms = await _arrival_ms(chunk.data async for chunk in output)
    await process.communicate()
    return arrival_ms


async def _arrival_ms(output: AsyncIterator[bytes]) -> float:
    async for data in output:
        if data.startswith(b"ready"):
            return now_ms()
    raise SkerryError("a new VM did not run `echo`; `sudo skerry doctor` tests the VMM")
