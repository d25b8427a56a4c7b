"""One create at a time: a bare restore, a pool hit and a pool miss."""

from collections.abc import Sequence

from skerry_stack.bench import spans
from skerry_stack.bench.results import Figure, Result, Timing, ratio
from skerry_stack.bench.sides import Create
from skerry_stack.bench.trial import Trial, together

VMS = 8
BARE = "First output, bare restore"
HIT = "First output, pool hit"
MISS = "First output, pool miss"


async def measure(trial: Trial) -> Result:
    pooled, unpooled, bare = await together(
        trial.served(), trial.served(warm_slots=0), trial.bare()
    )
    restores_ms, hits, misses = list[float](), list[Create](), list[Create]()

    async def restore() -> None:
        restores_ms.append(await bare.restore_at_once(1))

    async def hit() -> None:
        hits.append(await pooled.create())

    async def miss() -> None:
        misses.append(await unpooled.create())

    await trial.in_turns(trial.rounds, (restore, hit, miss))
    return summarise(restores_ms, hits, misses)


def summarise(
    restores_ms: Sequence[float], hits: Sequence[Create], misses: Sequence[Create]
) -> Result:
    bare = Timing(BARE, restores_ms)
    hit = Timing(HIT, [each.first_output_ms for each in hits])
    miss = Timing(MISS, [each.first_output_ms for each in misses])
    hit_call, hit_unwoken, hit_share = _parts("pool hit", hits)
    miss_call, miss_unwoken, miss_share = _parts("pool miss", misses)
    return Result(
        "One create at a time in the default shape, to the first output of `echo`",
        [bare, hit, miss, hit_call, hit_unwoken, hit_share, miss_call, miss_unwoken, miss_share],
        [
            ratio("Pool hit, beside a bare restore", hit, bare, 0.3),
            ratio("Pool miss, beside a bare restore", miss, bare, 1.1),
            *(
                figure
                for call in (hit_call, hit_unwoken)
                for figure in (
                    Figure(f"{call.name}, p50", call.p50, "ms", 30),
                    Figure(f"{call.name}, p90", call.percentile(90), "ms", 45),
                )
            ),
            *(Figure(f"{each.name}, p50", each.p50, "ms", 15) for each in (hit_share, miss_share)),
            # They stay among the samples, so this says if a side was not what its name says.
            Figure(
                "Creates meant as hits that missed",
                sum(not spans.is_hit(each.trace) for each in hits),
            ),
        ],
        phases={
            "pool hit": spans.phases([each.trace for each in hits]),
            "pool miss": spans.phases([each.trace for each in misses]),
        },
    )


def _parts(side: str, creates: Sequence[Create]) -> tuple[Timing, Timing, Timing]:
    return (
        Timing(f"Create call, {side}", [each.call_ms for each in creates]),
        Timing(
            f"Create call without the wake, {side}",
            [each.call_ms - spans.wake_ms(each.trace) for each in creates],
        ),
        Timing(f"Services' share, {side}", [spans.services_ms(each.trace) for each in creates]),
    )
