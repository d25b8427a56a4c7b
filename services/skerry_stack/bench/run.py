"""Goes through the chosen measures, and leaves nothing behind however it ends."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Collection, Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from skerry.cli.output import describe_vmm, print_json
from skerry.errors import InvalidArgumentError
from skerry_common import settings as settings_file
from skerry_common.installation import Installation
from skerry_common.settings import Settings
from skerry_stack import prerequisites
from skerry_stack.bench import burst, hit_rate, host, idle, latency, plot, records, report, startup
from skerry_stack.bench.results import Result
from skerry_stack.bench.stacks import remove_abandoned, temporary_home
from skerry_stack.bench.trial import Trial
from skerry_stack.install import install
from skerry_stack.progress import showing_steps

MEASURES = {
    "latency": latency,
    "hit-rate": hit_rate,
    "burst": burst,
    "idle": idle,
    "records": records,
    "startup": startup,
}


def bench(
    only: Collection[str], rounds: int, rate_per_second: float, svg: Path | None, *, as_json: bool
) -> None:
    names = [name for name in MEASURES if name in only or not only]
    if svg:
        _check_plot(svg, names)
    settings, installation = _prepare(names)
    vmm, hardware, results = installation.vmm, host.hardware(), dict[str, Result]()

    async def measure_all() -> None:
        for name in names:
            with showing_steps() as steps:
                steps.step(f"Measuring {name}")
                async with AsyncExitStack() as resources:
                    trial = Trial(settings, installation, rounds, rate_per_second, steps, resources)
                    results[name] = await MEASURES[name].measure(trial)
            if not as_json:
                report.print_result(name, results[name])
            if svg and name == "latency":
                svg.write_text(_draw(results[name], vmm, hardware))

    if not as_json:
        print(f"VMM: {describe_vmm(vmm)}\nHardware: {hardware}", flush=True)
    asyncio.run(_until_signalled(measure_all()))
    if as_json:
        measures = {name: report.as_json(result) for name, result in results.items()}
        print_json({"vmm": vmm, "hardware": hardware, "rounds": rounds, "measures": measures})


def _check_plot(svg: Path, names: Collection[str]) -> None:
    if "latency" not in names:
        raise InvalidArgumentError("--plot draws latency, which --only leaves out; add it there")
    if svg.is_dir() or not svg.parent.is_dir():
        raise InvalidArgumentError(f"--plot cannot write {svg}; give a file in an existing folder")


def _prepare(names: Collection[str]) -> tuple[Settings, Installation]:
    prerequisites.check_machine()
    settings = settings_file.load()
    vmm, _ = prerequisites.choose_vmm(settings)
    prerequisites.check_node(vmm)
    remove_abandoned(settings)
    for name in names:
        host.check_memory(name, MEASURES[name].VMS)
    # As in the services. gRPC's handlers would slow every spawn of the bare side.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    with showing_steps() as steps, temporary_home(settings) as layout:
        apart = settings.model_copy(update={"home": layout.home, "cache_dir": settings.cache})
        return settings, install(apart, vmm, steps)


async def _until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Only the first signal cancels the work, so that no later one cuts its clean-up short."""
    task, received = asyncio.create_task(work), list[int]()

    def stop(number: int) -> None:
        if not received:
            # A VM that is cut short would otherwise be reported as having failed.
            logging.disable(logging.WARNING)
            task.cancel()
        received.append(number)
        print("==> Stopping, and removing the stacks", file=sys.stderr, flush=True)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # nohup has asked for one of them to be ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        await task
    except asyncio.CancelledError:
        sys.exit(128 + received[0])


def _draw(result: Result, vmm: str, hardware: str) -> str:
    labels = {latency.BARE: "Bare restore", latency.HIT: "Pool hit", latency.MISS: "Pool miss"}
    lines = [
        replace(each, name=labels[each.name]) for each in result.timings if each.name in labels
    ]
    kind = "QEMU's software emulation" if vmm == "qemu" else vmm.capitalize()
    caption = f"{kind} on {hardware}. {len(lines[0].samples_ms)} rounds."
    return plot.draw(lines, "The share of creates that have given their first output", caption)
