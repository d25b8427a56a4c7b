"""How many creates find a warm slot, when they arrive at random and do not wait for each other."""

import asyncio
import itertools
import random

from skerry.errors import SkerryError
from skerry_stack.bench import spans
from skerry_stack.bench.results import Figure, Result, Timing
from skerry_stack.bench.sides import Create
from skerry_stack.bench.trial import Trial, room_for, together

# The node is given room for no more, however high the rate.
VMS = 20
_ARRIVALS_PER_ROUND = 2


def arrival_seconds(count: int, rate_per_second: float) -> list[float]:
    """A Poisson process, the same in every run, scaled so that its mean rate is exact."""
    gaps = random.Random(0)
    times = list(itertools.accumulate(gaps.expovariate(1) for _ in range(count)))
    return [time / times[-1] * count / rate_per_second for time in times]


async def measure(trial: Trial) -> Result:
    side = await trial.served(node_memory_mib=room_for(VMS))
    count, creates, errors = trial.rounds * _ARRIVALS_PER_ROUND, list[Create](), list[str]()

    async def arrive(after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        try:
            creates.append(await side.create())
        except SkerryError as error:
            errors.append(str(error))
        trial.steps.detail(f"create {len(creates) + len(errors)} of {count}")

    await trial.settle()
    await together(*map(arrive, arrival_seconds(count, trial.rate_per_second)))
    hits = sum(spans.is_hit(each.trace) for each in creates)
    outputs = Timing("First output, hits and misses", [each.first_output_ms for each in creates])
    return Result(
        f"{count} creates that arrive at random, each deleted after its first output",
        [outputs] if creates else [],
        [
            Figure(f"Hit rate, at {trial.rate_per_second:g} a second", 100 * hits / count, "%"),
            Figure("Failed creates", len(errors)),
        ],
        errors=sorted(set(errors)),
    )
