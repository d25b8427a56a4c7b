"""Create to first output on Firecracker, beside microsandbox on the same host.

    sudo .venv/bin/python -m benchmarks.microsandbox_rival [--rounds 10]

It fetches microsandbox into the tests' cache, and then moves into a network namespace of its own.
Where KVM does not work, the host is the tests' emulated one. It holds microsandbox and two nodes,
one with warm slots and one without. Each node has its own control side, outside that host, so that
placement cannot choose between them. The sides take turns.
"""

import argparse
import asyncio
import os
import shlex
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from skerry import AsyncClient, limits
from skerry.cli.output import print_table

# By name, because they have no types and mypy would follow an import statement into them.
assets, kvm_host, stack, world = (
    import_module(f"tests.support.{name}") for name in ("assets", "kvm_host", "stack", "world")
)

RIVAL = "microsandbox==0.7.11"
TOTAL = "to first output"
WARM_UP_ROUNDS = 1
WARM_SLOTS = 2
QUIET_IDLE_SHARE = 0.85
WAIT_SECONDS = 120

# Seconds by name: the total, and on Skerry's sides each span of the create.
Sample = dict[str, float]


def fetch_rival() -> Path:
    """Returns a folder with the package in `site`, and a small Debian for its guests in `root`."""

    def build(folder: Path) -> None:
        assets.builder.progress.step(f"Fetching {RIVAL}")
        install = (*assets.UV, "pip", "install", "--python", sys.executable, "--only-binary=:all:")
        assets.builder.run(*install, "--target", folder / "site", RIVAL)
        assets.builder.bootstrap(folder / "root", "essential", ["coreutils"])

    return Path(assets.builder.cached("microsandbox", [RIVAL], build))


@asynccontextmanager
async def open_rival(host: Any, cached: str) -> AsyncIterator[Callable[[], Awaitable[Sample]]]:
    """One process makes every sandbox, so Python's start is not counted."""
    source = Path(__file__).with_name("microsandbox_client.py").read_text()
    folder = f"{host.cache}/{cached}"
    with socket.create_server((host.world_address, 0)) as listener:
        listener.setblocking(False)
        shape = (limits.DEFAULT_VCPUS, limits.DEFAULT_MEMORY_MIB)
        argv = (host.python, "-c", source, *listener.getsockname(), f"{folder}/root", *shape)
        line = kvm_host.with_env(
            shlex.join(map(str, argv)), PYTHONPATH=f"{folder}/site", MSB_HOME=f"{host.scratch}/msb"
        )
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(kvm_host.must(host, line))
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            reader, writer = await asyncio.open_connection(sock=connection)

            async def measure() -> Sample:
                writer.write(b"\n")
                return {TOTAL: float(await reader.readline())}

            try:
                yield measure
            finally:
                writer.close()
                await asyncio.wait([running])


@asynccontextmanager
async def open_node(
    host: Any, home: Path, port: int, **settings: int
) -> AsyncIterator[AsyncClient]:
    """Yields a client of a control side here, whose only node is on `host`."""
    variables = {
        "SKERRY_HOME": f"{host.scratch}/{home.name}-node",
        "SKERRY_CACHE_DIR": host.cache,
        "SKERRY_VMM": "firecracker",
        "SKERRY_FIRECRACKER_DIR": f"{host.cache}/{assets.firecracker().name}",
        "SKERRY_DATAPLANE_LISTEN": f"{host.address}:{port}",
        "SKERRY_EGRESS_RESOLVER": "127.0.0.1",
        **{f"SKERRY_{name.upper()}": value for name, value in settings.items()},
    }
    skerry = kvm_host.with_env(f"{host.python} -m skerry.cli", **variables)
    control = stack.Stack(home, controller_listen=world.free_address(host.world_address))
    with control.running("--no-node"):
        token = control.ok("node", "token", "--name", home.name).strip()
        try:
            await kvm_host.must(host, f"{skerry} up --detach --join {token}")
            async with control.async_client() as client:
                yield client
        finally:
            await kvm_host.must(host, f"{skerry} down --force")


async def first_output(client: AsyncClient, *, hit: bool) -> Sample:
    started = time.perf_counter()
    async with await client.create() as sandbox:
        created = time.perf_counter()
        process = await sandbox.start(["echo", "ready"], stdin=False)
        async with aclosing(process.output()) as output:
            assert (await anext(output)).data == b"ready\n"
        answered = time.perf_counter()
        await process.communicate()
        spans = (await client.trace(sandbox.id)).spans
    assert any(span.name == "claim" for span in spans) == hit, "a create took the other path"
    sample = {TOTAL: answered - started, "the command": answered - created}
    for span in sorted(spans, key=lambda span: span.start_time):
        name = f"{span.service}: {span.name}"
        sample[name] = sample.get(name, 0) + (span.end_time - span.start_time).total_seconds()
    return sample


async def idle_share(host: Any) -> float:
    # A builtin, since under emulation starting a program would show in the figure.
    cpu = 'read line </proc/stat; echo "$line"'
    lines = await kvm_host.must(host, f"{cpu}; sleep 2; {cpu}")
    before, after = (map(int, line.split()[1:9]) for line in lines.splitlines())
    ticks = [new - old for old, new in zip(before, after, strict=True)]
    return ticks[3] / sum(ticks)


async def settle(host: Any, warm: AsyncClient) -> None:
    """Waits until the last side's clean-up is over, and the pool is full again."""
    async with asyncio.timeout(WAIT_SECONDS):
        while (
            await idle_share(host) < QUIET_IDLE_SHARE
            or (await warm.nodes.list())[0].warm_slots < WARM_SLOTS
        ):
            pass


async def compare(folder: Path, cached: str, rounds: int) -> dict[str, list[Sample]]:
    async with (
        kvm_host.open_kvm_host(folder, cached) as host,
        open_node(host, folder / "warm", 7422) as warm,
        open_node(host, folder / "cold", 7432, warm_slots=0) as cold,
        open_rival(host, cached) as rival,
    ):
        sides: dict[str, Callable[[], Awaitable[Sample]]] = {
            "microsandbox": rival,
            "pool hit": partial(first_output, warm, hit=True),
            "pool miss": partial(first_output, cold, hit=False),
        }
        samples = defaultdict(list)
        for _ in range(WARM_UP_ROUNDS + rounds):
            for name, side in sides.items():
                await settle(host, warm)
                samples[name].append(await side())
                print(f"{name}: {samples[name][-1][TOTAL]:.3f} s", file=sys.stderr)
    return {name: each[WARM_UP_ROUNDS:] for name, each in samples.items()}


def report(samples: dict[str, list[Sample]]) -> None:
    def medians(side: str) -> Sample:
        names = dict.fromkeys(name for sample in samples[side] for name in sample)
        return {name: statistics.median(s.get(name, 0) for s in samples[side]) for name in names}

    rows = [("TO FIRST OUTPUT", "P50", "P90", "TIMES FASTER")]
    for side, each in samples.items():
        p50 = medians(side)[TOTAL]
        p90 = statistics.quantiles((s[TOTAL] for s in each), n=10, method="inclusive")[-1]
        ratio = medians("microsandbox")[TOTAL] / p50
        rows.append((side, f"{p50 * 1000:.0f} ms", f"{p90 * 1000:.0f} ms", f"{ratio:.1f}"))
    print_table(rows)
    for side in ("pool hit", "pool miss"):
        print()
        phases = ((name, f"{seconds * 1000:.0f} ms") for name, seconds in medians(side).items())
        print_table([(side.upper(), "P50"), *phases])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = max(parser.parse_args().rounds, 2)
    if os.geteuid() != 0:
        sys.exit("this needs root; run it with sudo")
    for name in [name for name in os.environ if name.startswith(("SKERRY_", "OTEL_", "MSB_"))]:
        del os.environ[name]
    assets.prepare({"kvm_host"})
    cached = fetch_rival().name
    world.seal()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        samples = asyncio.run(compare(Path(folder), cached, rounds))
    where = "KVM" if assets.has_kvm() else "an emulated host, with Skerry's control side outside it"
    print(f"Firecracker and {RIVAL} on {where}, {rounds} rounds\n")
    report(samples)


if __name__ == "__main__":
    main()
