"""What a measure works with: sides that are removed when it ends, and turns for them to take."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from skerry import AsyncClient, limits
from skerry.errors import SkerryError
from skerry_common.installation import Installation
from skerry_common.layout import Layout
from skerry_common.settings import Settings
from skerry_dataplane.vmm.driver import Shape
from skerry_services.vm.pools import STANDING_SLOTS
from skerry_stack.bench import usage
from skerry_stack.bench.sides import Bare, Served
from skerry_stack.bench.stacks import own_stack, temporary_home
from skerry_stack.progress import Steps
from skerry_stack.rig import open_rig

T = TypeVar("T")

# Services put off refilling for up to a second, and are quiet until then.
_REST_SECONDS = 1.2
_QUIET_SECONDS = 0.4
_QUIET_CORES = 0.1
_PATIENCE_SECONDS = 120


@dataclass
class Trial:
    settings: Settings
    installation: Installation
    rounds: int
    rate_per_second: float
    steps: Steps
    resources: AsyncExitStack
    _layouts: list[Layout] = field(default_factory=list)
    _pooled: list[Served] = field(default_factory=list)

    async def served(self, **settings: object) -> Served:
        """A stack that has made its base snapshot, and has served a create."""
        start = asyncio.to_thread(self.resources.enter_context, own_stack(**settings))
        stack = await uninterrupted(start)
        client = AsyncClient(stack.connection.url, stack.connection.api_key)
        side = Served(stack, await self.resources.enter_async_context(client))
        self._layouts.append(stack.layout)
        if settings.get("warm_slots") != 0:
            self._pooled.append(side)
        await side.create()
        return side

    async def bare(self) -> Bare:
        """A rig with a snapshot of the default shape, which it has restored once."""
        layout = self.resources.enter_context(temporary_home(self.settings))
        opening = open_rig(layout.doctor.home, self.settings, self.installation)
        rig = await self.resources.enter_async_context(opening)
        self._layouts.append(rig.layout)
        shape = Shape(limits.DEFAULT_VCPUS, limits.DEFAULT_MEMORY_MIB)
        booted = await rig.boot(shape, limits.DEFAULT_DISK_MIB)
        side = Bare(rig, await rig.snapshot(booted))
        await rig.delete(booted)
        await side.restore_at_once(1)
        return side

    async def in_turns(self, rounds: int, sides: Sequence[Callable[[], Awaitable[None]]]) -> None:
        """Each starts on a quiet machine, and each round begins with another side."""
        for number in range(rounds):
            self.steps.detail(f"round {number + 1} of {rounds}")
            for place in range(len(sides)):
                await self.settle()
                await sides[(number + place) % len(sides)]()

    async def settle(self, pids: Callable[[Layout], set[int]] = usage.all_pids) -> None:
        """Waits until every pool is refilled, and the clean-up of what came before is over."""

        def cpu_seconds() -> dict[int, float]:
            return usage.cpu_seconds(pid for layout in self._layouts for pid in pids(layout))

        await asyncio.sleep(_REST_SECONDS)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            slots = [await side.warm_slots() for side in self._pooled]
            before = cpu_seconds()
            await asyncio.sleep(_QUIET_SECONDS)
            cores = usage.cpu_seconds_between(before, cpu_seconds()) / _QUIET_SECONDS
            if any(count < STANDING_SLOTS for count in slots):
                problem = "a warm pool did not fill"
            elif cores > _QUIET_CORES:
                problem = f"the stacks kept {cores:.0%} of a core busy"
            else:
                return
            if time.monotonic() > deadline:
                raise SkerryError(
                    f"nothing can be timed, as {problem} for {_PATIENCE_SECONDS} s; "
                    "run this again when the machine is less busy"
                )


def room_for(sandboxes: int) -> int:
    """A node's memory in MiB. It may be more than the machine has, as guests touch little of it."""
    return (sandboxes + STANDING_SLOTS) * limits.DEFAULT_MEMORY_MIB


async def together(*work: Coroutine[Any, Any, Any]) -> list[Any]:
    """If one fails the rest are ended first, so that clean-up races nothing."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """For work in a thread, which a cancellation would leave running."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
