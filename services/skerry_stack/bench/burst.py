"""Many creates at once, beside as many bare restores.

A pool grows after the first burst, so a stack with no pool shows a burst that nobody foresaw.
"""

import math
from collections.abc import Awaitable, Callable

from skerry import Trace
from skerry.errors import SkerryError
from skerry_stack.bench import spans
from skerry_stack.bench.results import Figure, Result, Timing, ratio
from skerry_stack.bench.sides import Served
from skerry_stack.bench.trial import Trial, room_for, together

_AT_ONCE = 20
# One side's pool may be full while another side has its turn.
VMS = 2 * _AT_ONCE
_ROUNDS_PER_BURST = 10


async def measure(trial: Trial) -> Result:
    room_mib = room_for(_AT_ONCE)
    pooled, unpooled, bare = await together(
        trial.served(node_memory_mib=room_mib),
        trial.served(node_memory_mib=room_mib, warm_slots=0),
        trial.bare(),
    )
    bare_ms, pooled_ms, unpooled_ms = list[float](), list[float](), list[float]()
    outcomes: list[Trace | SkerryError] = []

    async def restore() -> None:
        bare_ms.append(await bare.restore_at_once(_AT_ONCE))

    def create(side: Served, samples_ms: list[float]) -> Callable[[], Awaitable[None]]:
        async def turn() -> None:
            last_ms, ended = await side.create_at_once(_AT_ONCE)
            samples_ms.append(last_ms)
            outcomes.extend(ended)

        return turn

    bursts = math.ceil(trial.rounds / _ROUNDS_PER_BURST)
    await trial.in_turns(
        bursts, (restore, create(pooled, pooled_ms), create(unpooled, unpooled_ms))
    )
    restores = Timing("Last ready, bare restores", bare_ms)
    with_pool = Timing("Last ready, with a pool", pooled_ms)
    without = Timing("Last ready, with no pool", unpooled_ms)
    errors = [str(each) for each in outcomes if isinstance(each, SkerryError)]
    hits = sum(spans.is_hit(each) for each in outcomes if isinstance(each, Trace))
    return Result(
        f"{_AT_ONCE} creates at once, until each has given its first output",
        [restores, with_pool, without],
        [
            ratio("Burst with a pool, beside bare restores", with_pool, restores, 1.25),
            ratio("Burst with no pool, beside bare restores", without, restores, 1.25),
            Figure("Hit rate in a burst with a pool", 100 * hits / (bursts * _AT_ONCE), "%"),
            Figure("Failed creates in all bursts", len(errors), at_most=0),
        ],
        errors=sorted(set(errors)),
    )
