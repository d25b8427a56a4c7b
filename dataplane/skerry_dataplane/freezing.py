"""Stopping a machine: for as long as its owner likes, or for the moment that a snapshot takes."""

import asyncio
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from skerry import limits
from skerry.errors import DeadlineExceededError, SkerryError
from skerry.internal.v1.common_pb2 import ChangeMarks, IdleCondition
from skerry_common import btrfs, files, formats
from skerry_common.layout import FROZEN, LIVE_FILES
from skerry_dataplane import agent
from skerry_dataplane.jail import GUEST_FILES
from skerry_dataplane.machine import Machine
from skerry_dataplane.vmm.driver import Ballooning

MANIFEST = "manifest.json"

# What a guest is given for a step that the operation can do without.
_COURTESY_SECONDS = 10


async def flush(machine: Machine) -> ChangeMarks:
    if machine.activity.is_paused:
        return ChangeMarks(cpu=-1, disk=-1)
    try:
        async with asyncio.timeout(limits.FLUSH_SECONDS):
            return await agent.flush(machine)
    except TimeoutError:
        raise DeadlineExceededError(
            f"sandbox {machine.id} did not flush its filesystem in {limits.FLUSH_SECONDS} s; take "
            "a full checkpoint, which does not need that",
            "FLUSH_TIMED_OUT",
        ) from None


async def pause(machine: Machine, only_if: IdleCondition | None) -> bool:
    """Returns False, and leaves it as it is, if it has been in use too lately."""
    activity = machine.activity
    if only_if and only_if.count_detached and not activity.is_paused:
        # A guest that does not answer may be too busy to.
        idle_seconds = 0
        with suppress(SkerryError, TimeoutError):
            idle_seconds = await asyncio.wait_for(agent.idle_seconds(machine), _COURTESY_SECONDS)
        activity.touch(seconds_ago=min(idle_seconds, activity.idle_seconds))
    if only_if and activity.idle_seconds < only_if.seconds:
        return False
    # A cold boot of what is paused or suspended should find the files as they were.
    with suppress(SkerryError):
        await flush(machine)
    if only_if and activity.idle_seconds < only_if.seconds:
        return False
    if not activity.is_paused:
        activity.mark_paused(True)
        try:
            async with machine.operation("pause"):
                await machine.freeze()
        except SkerryError:
            activity.mark_paused(False)
            await recover(machine)
            machine.thawed.set()
            raise
    return True


async def unpause(machine: Machine) -> None:
    if machine.activity.is_paused:
        await _carry_on(machine)
        machine.activity.mark_paused(False)


async def recover(machine: Machine) -> None:
    """After a step that failed or was cut short: as paused as it is marked, with no balloon."""
    with suppress(SkerryError):
        async with machine.operation("recover", seconds=_COURTESY_SECONDS):
            await (machine.freeze() if machine.activity.is_paused else machine.thaw())
            if isinstance(machine.driver, Ballooning):
                await machine.driver.set_balloon(machine.jail, 0)


async def save(machine: Machine, live: Path, folder: Path) -> float:
    """Fills `folder`, and returns the seconds for which the guest was frozen."""
    await asyncio.to_thread(files.remove_tree, folder)
    folder.mkdir(mode=0o700)
    # A snapshot keeps the kernel and tools that it was made with.
    for name in GUEST_FILES:
        (folder / name).hardlink_to(machine.jail.folder / name)
    manifest = {"vmm": machine.driver.fingerprint, "shape": asdict(machine.shape)}
    (folder / MANIFEST).write_bytes(formats.SNAPSHOT_MANIFEST.dumps(manifest))
    # What is written out now need not be in the freeze. A second pass takes what came meanwhile.
    for name in [name for name in LIVE_FILES if (live / name).exists()] * 2:
        await asyncio.to_thread(files.sync, live / name)
    was_running, began = not machine.activity.is_paused, time.monotonic()
    try:
        async with machine.operation("save", seconds=600):
            if was_running:
                await machine.freeze()
            await machine.driver.save(machine.jail, machine.shape, folder)
            await asyncio.to_thread(btrfs.snapshot, live, folder / FROZEN)
    finally:
        machine.cut_connections()
        frozen_seconds = await _carry_on(machine) - began if was_running else 0
    return frozen_seconds


async def _carry_on(machine: Machine) -> float:
    """Returns the time at which the guest ran again."""
    async with machine.operation("resume"):
        await machine.driver.resume(machine.jail)
    resumed = time.monotonic()
    # Its clock stood still. Callers wait for this too, as the first connection may be dropped.
    try:
        with suppress(SkerryError, TimeoutError):
            await asyncio.wait_for(agent.wake(machine, None), _COURTESY_SECONDS)
    finally:
        machine.thawed.set()
    return resumed
