"""A checkpoint beside a full dump of the same guest's memory, and a fork beside a create.

    sudo .venv/bin/python -m benchmarks.checkpoint [--rounds 5] [--history 100]

The guest has 1 GiB, mostly filled with data that does not compress. Before each checkpoint it
changes 10 MiB, of its memory or of a file, in one piece or as pages scattered over all of it.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from skerry import Client, Sandbox
from skerry.cli.output import print_table
from skerry_common.layout import MEMORY, Layout
from skerry_stack.bench.host import hardware
from skerry_stack.bench.stacks import NO_POOLS, own_stack

CHANGED_MIB = 10
WRITER = f"""
import mmap, os, random, sys
PAGE, block = 4096, os.urandom(1 << 20)
memory, page = mmap.mmap(-1, 640 << 20, mmap.MAP_PRIVATE), mmap.mmap(-1, PAGE)
file = os.open("/root/data", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
for number in range(640):
    memory.write(block)
for number in range(256):
    os.pwrite(file, memoryview(memory)[: 1 << 20], number << 20)
print(flush=True)
for line in sys.stdin:
    place, pattern = line.split()
    total, count = (640 if place == "memory" else 256) * 256, {CHANGED_MIB} * 256
    first = random.randrange(total - count)
    scattered = random.sample(range(total), count)
    for number in scattered if pattern == "scattered" else range(first, first + count):
        if place == "memory":
            memory[number * PAGE : (number + 1) * PAGE] = os.urandom(PAGE)
        else:
            page[:] = os.urandom(PAGE)
            os.pwrite(file, page, number * PAGE)
    print(flush=True)
"""


@dataclass(frozen=True)
class Sample:
    freeze_seconds: float
    call_seconds: float
    stored_mib: float
    pool_mib: float


class Subject:
    def __init__(self, layout: Layout, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._layout = layout
        self._writer = sandbox.start(["python3", "-c", WRITER])
        self._wait()
        sandbox.checkpoint()

    def checkpoint(self, change: str) -> Sample:
        used_bytes = self._pool_bytes()
        self._writer.write(f"{change}\n")
        self._wait()
        started = time.perf_counter()
        taken = self.sandbox.checkpoint()
        seconds = time.perf_counter() - started
        added_bytes = self._pool_bytes() - used_bytes
        return Sample(
            taken.freeze_seconds, seconds, taken.stored_bytes / 2**20, added_bytes / 2**20
        )

    def dump(self) -> float:
        """The least that any VMM's dump does: it writes the memory to a new file, and syncs it."""
        target = self._layout.pool / "dump"
        self.sandbox.pause()
        content = (self._layout.live(self.sandbox.id) / MEMORY).read_bytes()
        started = time.perf_counter()
        with target.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        seconds = time.perf_counter() - started
        target.unlink()
        self.sandbox.resume()
        return seconds

    def _wait(self) -> None:
        piece = next(self._writer.output())
        assert piece.stream == "stdout", piece.data

    def _pool_bytes(self) -> int:
        subprocess.run(["sync", "--file-system", self._layout.pool], check=True)
        return shutil.disk_usage(self._layout.pool).used


def row(name: str, samples: list[Sample], dump_seconds: float) -> tuple[str, ...]:
    freeze, call, stored, pool = (
        statistics.median(values)
        for values in zip(*(vars(s).values() for s in samples), strict=True)
    )
    return (
        *(name, f"{freeze * 1000:.0f} ms", f"{freeze / dump_seconds:.2f}", f"{call:.2f} s"),
        *(f"{stored:.1f} MiB", f"{pool:.1f} MiB"),
    )


def checkpoints(layout: Layout, rounds: int, history: int) -> None:
    rows = []
    for disk_gib in (8, 32):
        with Client().create(memory_mib=1024, disk_mib=disk_gib << 10) as sandbox:
            subject = Subject(layout, sandbox)
            dump_seconds = statistics.median(subject.dump() for _ in range(3))
            rows.append(
                (f"{disk_gib} GiB disk: full dump", f"{dump_seconds * 1000:.0f} ms", *[""] * 4)
            )
            for place in ("memory", "disk"):
                for pattern in ("contiguous", "scattered"):
                    samples = [subject.checkpoint(f"{place} {pattern}") for _ in range(rounds)]
                    rows.append(row(f"  {place}, {pattern}", samples, dump_seconds))
        for checkpoint in Client().checkpoints.list():
            Client().checkpoints.delete(checkpoint)
    with Client().create(memory_mib=1024) as sandbox:
        subject = Subject(layout, sandbox)
        long = [subject.checkpoint("memory scattered") for _ in range(history)]
    rows.append(row(f"first 5 of {history}, scattered", long[:5], dump_seconds))
    rows.append(row(f"last 5 of {history}", long[-5:], dump_seconds))
    print_table([("10 MIB CHANGED", "FREEZE", "OF DUMP", "CALL", "STORE", "POOL"), *rows])
    sizes_mib = [sample.stored_mib for sample in long]
    merges = sum(size > 1.8 * statistics.median(sizes_mib) for size in sizes_mib)
    first_ms, last_ms = (long[end].freeze_seconds * 1000 for end in (0, -1))
    print(
        f"\nFreeze of the first: {first_ms:.0f} ms, of the last: {last_ms:.0f} ms. {merges} merged "
        f"layers, storing up to {max(sizes_mib):.0f} MiB in up to "
        f"{max(sample.call_seconds for sample in long):.1f} s. "
        f"The mean is {statistics.mean(sizes_mib):.1f} MiB."
    )


def forks(rounds: int) -> None:
    def timed(make: Callable[[], list[Sandbox]]) -> float:
        time.sleep(1.2)
        started = time.perf_counter()
        made = make()
        seconds = time.perf_counter() - started
        for sandbox in made:
            sandbox.delete()
        return seconds

    client = Client()
    with client.create() as parent:
        sides = (lambda: [client.create()], lambda: parent.fork(1), lambda: parent.fork(5))
        samples = [[timed(side) for side in sides] for _ in range(1 + rounds)][1:]
    create, one, five = (statistics.median(side) for side in zip(*samples, strict=True))
    further = (five - one) / 4
    print(
        f"A create: {create * 1000:.0f} ms. A fork of one: {one * 1000:.0f} ms. Each further "
        f"child: {further * 1000:.0f} ms, which is {further / create:.2f} of a create."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--history", type=int, default=100)
    options = parser.parse_args()
    with own_stack(**NO_POOLS) as stack:
        stack.become_default()
        print(f"{Client().nodes.list()[0].vmm}, {hardware()}, {options.rounds} rounds\n")
        forks(options.rounds)
        checkpoints(stack.layout, options.rounds, options.history)


if __name__ == "__main__":
    main()
