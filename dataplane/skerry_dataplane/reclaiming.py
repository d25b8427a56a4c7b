"""Takes back the memory that an idle guest has freed, by filling its balloon for a moment."""

import asyncio
import re
from contextlib import suppress
from pathlib import Path

from skerry.errors import SkerryError
from skerry_dataplane import agent
from skerry_dataplane.machine import Machine
from skerry_dataplane.machines import Machines
from skerry_dataplane.vmm.driver import Ballooning

IDLE_SECONDS = 30
# Less growth than this is not worth waking a guest for.
GROWTH_MIB = 64
# What the guest is left, so that it need not drop its caches.
_MARGIN_MIB = 48
_FILL_SECONDS = 20
_POLL_SECONDS = 0.1


async def keep_reclaiming(machines: Machines) -> None:
    """One machine at a time, and each only once for each time that it has grown."""
    lowest_mib: dict[str, int] = {}
    while isinstance(driver := machines.driver, Ballooning):
        await asyncio.sleep(IDLE_SECONDS / 2)
        lowest_mib = {id: lowest_mib.get(id, 0) for id in machines.running()}
        for id in lowest_mib:
            with suppress(SkerryError, OSError):
                machine = machines.get(id)
                size_mib = _private_mib(machine)
                lowest_mib[id] = min(lowest_mib[id], size_mib)
                if size_mib >= lowest_mib[id] + GROWTH_MIB:
                    # A snapshot taken meanwhile would keep the balloon full in every copy.
                    async with machines.alone_with(id):
                        activity = machine.activity
                        if activity.idle_seconds >= IDLE_SECONDS and not activity.is_paused:
                            lowest_mib[id] = size_mib
                            await _reclaim(machine, driver)


async def _reclaim(machine: Machine, driver: Ballooning) -> None:
    """The guest fills it with the pages that it freed last, which are those that the node holds.

    It also clears each one, so a larger balloon would only add to the next snapshot's work.
    """
    idle_seconds = machine.activity.idle_seconds
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_FILL_SECONDS):
                free_mib = await agent.free_mib(machine)
                size_mib = max(min(free_mib - _MARGIN_MIB, _private_mib(machine)), 0)
                await driver.set_balloon(machine.jail, size_mib)
                # A guest's count of free pages is only about right.
                while await agent.free_mib(machine) > free_mib - size_mib * 0.9:
                    if machine.activity.idle_seconds < idle_seconds:
                        break
                    await asyncio.sleep(_POLL_SECONDS)
    finally:
        async with machine.operation("empty its balloon"):
            await driver.set_balloon(machine.jail, 0)


def _private_mib(machine: Machine) -> int:
    status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in machine.cgroup.pids())
    return sum(map(int, re.findall(r"RssAnon:\s*(\d+)", status))) >> 10
