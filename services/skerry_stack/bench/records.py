"""Whether a long history slows the API down."""

import random
from collections import defaultdict
from functools import partial

from skerry._transport import AsyncTransport
from skerry.v1.sandbox_pb2 import GetSandboxRequest, ListSandboxesRequest
from skerry_stack.bench import history, spans
from skerry_stack.bench.results import Result, Timing, ratio
from skerry_stack.bench.sides import now_ms
from skerry_stack.bench.trial import Trial, together

VMS = 8
_FEW, _MANY = 1000, 100_000
_READS_PER_ROUND = 10
# The services' share is here because a slow guest would hide a slow query.
_CALLS = ("Create", "Services' share of a create", "Get", "A page of list")


async def measure(trial: Trial) -> Result:
    sides = dict(zip((_FEW, _MANY), await together(trial.served(), trial.served()), strict=True))
    trial.steps.detail("filling the databases")
    ids = {count: await history.fill(side.stack.layout, count) for count, side in sides.items()}
    samples_ms: dict[tuple[str, int], list[float]] = defaultdict(list)
    create, share, get, page = _CALLS

    async def create_one(count: int) -> None:
        made = await sides[count].create()
        samples_ms[create, count].append(made.call_ms)
        samples_ms[share, count].append(spans.services_ms(made.trace))

    await trial.in_turns(trial.rounds, [partial(create_one, count) for count in sides])
    await trial.settle()
    # The client's own `list` would go on through every page.
    apis = {count: AsyncTransport(side.stack.connection) for count, side in sides.items()}
    for api in apis.values():
        trial.resources.push_async_callback(api.close)
        await api.call("ListSandboxes", ListSandboxesRequest())
    choices = random.Random(0)
    for _ in range(trial.rounds * _READS_PER_ROUND):
        for count, api in choices.sample(list(apis.items()), len(apis)):
            for name, method, request in (
                (get, "GetSandbox", GetSandboxRequest(sandbox=choices.choice(ids[count]))),
                (page, "ListSandboxes", ListSandboxesRequest()),
            ):
                started_ms = now_ms()
                await api.call(method, request)
                samples_ms[name, count].append(now_ms() - started_ms)
    timings = {
        (name, count): Timing(f"{name}, with {count:,}", samples_ms[name, count])
        for name in _CALLS
        for count in sides
    }
    return Result(
        f"{_MANY:,} sandboxes on record beside {_FEW:,}, a fifth suspended and the rest deleted",
        list(timings.values()),
        [
            ratio(f"{name}, many beside few", timings[name, _MANY], timings[name, _FEW], 1.2)
            for name in _CALLS
        ],
    )
