"""Create to first output through every service, beside a bare restore on the same VMM.

    sudo .venv/bin/python -m benchmarks.create [--rounds 30]

It starts a stack of its own, on loopback, and removes it afterwards. The sides take turns, so that
both see the same machine. Each restores the default shape and runs `echo`.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from benchmarks.harness import hardware, own_stack, skerry
from skerry import AsyncClient, limits
from skerry.cli.output import print_table
from skerry_common import ids
from skerry_common.installation import Installation
from skerry_common.settings import Settings
from skerry_dataplane import agent, processes
from skerry_dataplane.vmm.driver import Shape
from skerry_stack.rig import Rig, open_rig

COMMAND = ["echo", "ready"]
WARM_UP_ROUNDS = 2
# Lets the clean-up of one round end before the next is timed.
REST_SECONDS = 1.2


async def through_the_services(client: AsyncClient) -> float:
    started = time.perf_counter()
    async with await client.create() as sandbox:
        process = await sandbox.start(COMMAND, stdin=False)
        async with aclosing(process.output()) as output:
            assert (await anext(output)).data == b"ready\n"
        elapsed = time.perf_counter() - started
        await process.communicate()
    return elapsed


async def bare(rig: Rig, snapshot_id: str, *, wake: bool) -> float:
    """The namespace and the disk are made before the clock starts, which favours this side."""
    id = await rig.provision(rig.layout.snapshot(snapshot_id))
    started = time.perf_counter()
    async with rig.machines.restoring(id, snapshot_id) as machine:
        if wake:
            await agent.wake(machine, {})
        async with aclosing(processes.run(machine, ids.new("prc"), {"argv": COMMAND})) as events:
            assert await anext(e.stdout async for e in events if e.stdout) == b"ready\n"
        elapsed = time.perf_counter() - started
    await rig.delete(id)
    return elapsed


async def compare(settings: Settings, rounds: int) -> dict[str, list[float]]:
    installation = Installation.read(settings.layout)
    async with (
        open_rig(settings.home / "bare", settings, installation) as rig,
        AsyncClient() as client,
    ):
        shape = Shape(limits.DEFAULT_VCPUS, limits.DEFAULT_MEMORY_MIB)
        booted = await rig.boot(shape, limits.DEFAULT_DISK_MIB)
        snapshot_id = await rig.snapshot(booted)
        await rig.delete(booted)
        sides: dict[str, Callable[[], Awaitable[float]]] = {
            "bare restore": lambda: bare(rig, snapshot_id, wake=False),
            "bare restore, with the wake call": lambda: bare(rig, snapshot_id, wake=True),
            "through every service": lambda: through_the_services(client),
        }
        samples: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(WARM_UP_ROUNDS + rounds):
            for name, side in sides.items():
                await asyncio.sleep(REST_SECONDS)
                samples[name].append(await side())
    return {name: seconds[WARM_UP_ROUNDS:] for name, seconds in samples.items()}


def report(samples: dict[str, list[float]]) -> None:
    baseline = statistics.median(samples["bare restore"])
    rows = (
        (
            name,
            f"{statistics.median(seconds) * 1000:.0f} ms",
            f"{statistics.quantiles(seconds, n=10, method='inclusive')[-1] * 1000:.0f} ms",
            f"{statistics.median(seconds) / baseline:.2f}",
        )
        for name, seconds in samples.items()
    )
    print_table([("TO FIRST OUTPUT", "P50", "P90", "RATIO"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = max(parser.parse_args().rounds, 2)
    with own_stack() as settings:
        skerry("down")
        second_up_seconds = skerry("up", "--detach")
        cli_seconds = statistics.median(skerry("ls", "--quiet") for _ in range(5))
        vmm = Installation.read(settings.layout).vmm
        samples = asyncio.run(compare(settings, rounds))
    print(f"{vmm}, {hardware()}, {rounds} rounds\n")
    report(samples)
    print(f"\nA second `skerry up`: {second_up_seconds:.1f} s. `skerry ls`: {cli_seconds:.2f} s.")


if __name__ == "__main__":
    main()
