"""What sandboxes that do nothing cost, beside a stack that has none."""

import asyncio
import time

from skerry_stack.bench import usage
from skerry_stack.bench.results import Figure, Result
from skerry_stack.bench.sides import first_output
from skerry_stack.bench.trial import Trial, room_for, together

_SANDBOXES = 50
VMS = _SANDBOXES + 8
# The pages of their code are left out: the kernel takes those back whenever it likes.
_OF_SERVICES = ("Pss_Anon", "Pss_Shmem")
_OF_A_VM = ("Private_Clean", "Private_Dirty")


async def measure(trial: Trial) -> Result:
    # With no more room than this, the pool is no larger at the end than at the start.
    room_mib = room_for(_SANDBOXES)
    full, empty = await together(*(trial.served(node_memory_mib=room_mib) for _ in range(2)))
    layout, ids = full.stack.layout, []
    await trial.settle()
    before_mib = usage.memory_mib(usage.service_pids(layout), *_OF_SERVICES)
    for number in range(_SANDBOXES):
        trial.steps.detail(f"sandbox {number + 1} of {_SANDBOXES}")
        sandbox = await full.client.create()
        await first_output(sandbox)
        ids.append(sandbox.id)
    # Idle guests are never quite still.
    await trial.settle(usage.service_pids)
    vmms = {pid for id, pids in usage.vmm_pids(layout).items() if id in ids for pid in pids}

    def cpu_seconds() -> list[dict[int, float]]:
        groups = usage.service_pids(layout), usage.service_pids(empty.stack.layout), vmms
        return [usage.cpu_seconds(pids) for pids in groups]

    trial.steps.detail(f"watching for {trial.rounds} s")
    before, started = cpu_seconds(), time.monotonic()
    await asyncio.sleep(trial.rounds)
    after, seconds = cpu_seconds(), time.monotonic() - started
    with_all, with_none, of_vms = (
        100 * usage.cpu_seconds_between(*pair) / seconds for pair in zip(before, after, strict=True)
    )
    added_mib = usage.memory_mib(usage.service_pids(layout), *_OF_SERVICES) - before_mib
    private_mib, core = usage.memory_mib(vmms, *_OF_A_VM), "% of a core"
    added = f"Services' CPU that {_SANDBOXES} idle sandboxes add"
    return Result(
        f"{_SANDBOXES} sandboxes that have run one command, watched for {trial.rounds} s",
        [],
        [
            Figure("Services' memory for each idle sandbox", added_mib / _SANDBOXES, "MiB", 1),
            Figure("Each VM's own private memory", private_mib / _SANDBOXES, "MiB"),
            Figure("Services' CPU with no sandbox", with_none, core),
            Figure(f"Services' CPU with {_SANDBOXES} idle", with_all, core),
            Figure(added, with_all - with_none, core, 2),
            Figure("Each VM's own CPU", of_vms / _SANDBOXES, core),
        ],
    )
