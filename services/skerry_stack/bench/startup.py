"""How long the operator waits: for a stack that has run before to start, and for the CLI."""

import asyncio
import math

from skerry_stack.bench.results import Figure, Result, Timing
from skerry_stack.bench.trial import Trial, uninterrupted

VMS = 4
_ROUNDS_PER_START = 10
_LISTINGS_PER_START = 3


async def measure(trial: Trial) -> Result:
    stack = (await trial.served()).stack
    ups_ms, listings_ms = [], []

    async def skerry_ms(*arguments: str) -> float:
        return 1000 * await uninterrupted(asyncio.to_thread(stack.skerry, *arguments))

    for _ in range(math.ceil(trial.rounds / _ROUNDS_PER_START)):
        await skerry_ms("down")
        ups_ms.append(await skerry_ms("up", "--detach"))
        await trial.settle()
        listings_ms += [await skerry_ms("ls", "--quiet") for _ in range(_LISTINGS_PER_START)]
    up = Timing("A second `skerry up`", ups_ms)
    return Result(
        "Whole commands, from their start to their exit",
        [up, Timing("`skerry ls`", listings_ms)],
        [Figure(f"{up.name}, p50", up.p50 / 1000, "s", 10)],
    )
