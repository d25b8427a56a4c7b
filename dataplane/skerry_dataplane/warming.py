"""A warm slot's machine: restored and exercised ahead of time, and paused until it is claimed."""

from collections.abc import Mapping
from contextlib import ExitStack

from skerry_common import telemetry
from skerry_dataplane import agent
from skerry_dataplane.machine import Machine

# The shell is the template's own, and other pools may be waiting.
_WARM_UP_SECONDS = 20


async def warm_and_pause(machine: Machine) -> None:
    """A guest's first command faults in its pages, and under emulation translates its code."""
    machine.is_slot = True
    async with machine.operation("warm up", _WARM_UP_SECONDS):
        await agent.run_unlisted(machine, "echo; env; exit")
        with ExitStack() as on_failure:
            # The agent accepts this during the call that follows, and a claim finds it waiting.
            sock = on_failure.enter_context(await machine.driver.connect(machine.jail))
            await agent.wake(machine, {}, is_warm=True)
            machine.spare_socket = sock
            on_failure.pop_all()
        machine.activity.mark_paused(True)
        await machine.freeze()


async def claim(machine: Machine, env: Mapping[str, str]) -> None:
    """Calls to the guest are refused until it has its owner's environment, entropy and clock."""
    async with machine.operation("wake"):
        with telemetry.span("resume"):
            await machine.thaw()
        with telemetry.span("wake"):
            await agent.wake(machine, env, is_warm=True)
    machine.check_alive()
    machine.is_slot = False
    machine.activity.touch()
    machine.activity.mark_paused(False)
