"""A warm slot's machine: restored and exercised ahead of time, and paused until it is claimed."""

from collections.abc import Mapping

from skerry_common import telemetry
from skerry_dataplane import agent
from skerry_dataplane.machine import Machine


async def warm_and_pause(machine: Machine) -> None:
    """A guest's first command faults in its pages, and under emulation translates its code."""
    async with machine.operation("warm up"):
        await agent.run_unlisted(machine, "echo")
        await agent.wake(machine, {})
        machine.activity.mark_paused(True)
        await machine.freeze()


async def claim(machine: Machine, env: Mapping[str, str]) -> None:
    """Calls to the guest are refused until it has its owner's environment, entropy and clock."""
    async with machine.operation("wake"):
        with telemetry.span("resume"):
            await machine.thaw()
        with telemetry.span("wake"):
            await agent.wake(machine, env)
    machine.activity.touch()
    machine.activity.mark_paused(False)
