"""Commands and files through the public API, beside the same calls straight to the agent.

    sudo .venv/bin/python -m benchmarks.relay [--rounds 5]

It starts a stack of its own, on loopback, and removes it afterwards. The sides take turns on one
agent: first one that runs natively, where the services' cost shows, then an emulated guest's.
"""

import argparse
import asyncio
import itertools
import json
import os
import socket
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.namespaces import Namespace
from benchmarks.native_agent import in_place_of_the_agent
from skerry import AsyncClient, AsyncSandbox
from skerry.cli.output import print_table
from skerry_common import ids
from skerry_common.layout import Layout
from skerry_dataplane import jobs, processes
from skerry_dataplane.machine import Machine
from skerry_guest import wiring
from skerry_guest.protocol import Connection, Frame, Header
from skerry_stack.bench.host import hardware
from skerry_stack.bench.stacks import NO_POOLS, own_stack

MIB = 1 << 20
CHUNK = os.urandom(MIB)
COMMANDS_A_ROUND = 30
STALL_SECONDS = 3
SMALL_FILES = 2000

Work = Callable[[], Awaitable[object]]


class _Link(Machine):
    """As much of a machine as it takes to call its agent."""

    id = "the benchmark's"

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self.freezes, self.thawed = 0, asyncio.Event()
        self.thawed.set()

    def check_alive(self) -> None:
        pass

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        with self._namespace.entered():
            sock = socket.socket()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
        sock.connect((wiring.CONTROL.guest_address, wiring.AGENT_PORT))
        connection = Connection(*await asyncio.open_connection(sock=sock, limit=256 << 10))
        try:
            yield connection
        finally:
            connection.abort()


class Direct:
    """The data plane's own code for these calls, in this process. Each returns the bytes moved."""

    def __init__(self, namespace: Namespace) -> None:
        self._link = _Link(namespace)

    async def run(self, argv: list[str]) -> int:
        events = processes.run(self._link, ids.new("prc"), {"argv": argv})
        return sum([len(event.stdout) async for event in events])

    async def write(self, path: str, mib: int) -> int:
        async with jobs.running(self._link, ids.new("job")) as job:
            job.ask_for_large_steps()
            await job.begin(_request("write", path, mode=None, attributes={}))
            for left in reversed(range(mib)):
                await job.push(Frame({"finish": not left}, CHUNK))
            return int((await job.finish()).header["file"]["size"])

    async def read(self, path: str) -> int:
        async with jobs.running(self._link, ids.new("job")) as job:
            job.ask_for_large_steps()
            first = await job.begin(_request("read", path, offset=0, length=None))
            return len(first.payload) + sum([len(frame.payload) async for frame in job.pull()])


class Relayed:
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox

    async def run(self, argv: list[str]) -> int:
        sizes: list[int] = []
        await self.sandbox.run(argv, on_stdout=lambda data: sizes.append(len(data)))
        return sum(sizes)

    async def write(self, path: str, mib: int) -> int:
        async def chunks() -> AsyncIterator[bytes]:
            for chunk in itertools.repeat(CHUNK, mib):
                yield chunk

        return (await self.sandbox.files.write(path, chunks())).size_bytes

    async def read(self, path: str) -> int:
        return sum([len(chunk) async for chunk in self.sandbox.files.stream(path)])


def _request(work: str, path: str, **options: object) -> Header:
    defaults = {"cwd": "", "root": "", "user": "", "override": False}
    return {"work": work, "path": path, **defaults, "options": options}


async def compare(direct: Direct, relayed: Relayed, path: str, mib: int, rounds: int) -> None:
    Call = Callable[[Direct | Relayed], Awaitable[int]]

    async def medians(call: Call, size: int, count: int) -> list[float]:
        samples: dict[Direct | Relayed, list[float]] = {direct: [], relayed: []}
        for _ in range(1 + count):
            for side, seconds in samples.items():
                started = time.perf_counter()
                assert await call(side) == size
                seconds.append(time.perf_counter() - started)
        return [statistics.median(seconds[1:]) for seconds in samples.values()]

    one, other = await medians(lambda side: side.run(["echo"]), 1, rounds * COMMANDS_A_ROUND)
    rows = [("a command", f"{one * 1e3:.1f} ms", f"{other * 1e3:.1f} ms", f"{other / one:.2f}")]
    transfers: dict[str, Call] = {
        "write": lambda side: side.write(path, mib),
        "read": lambda side: side.read(path),
        "output": lambda side: side.run(["cat", path]),
    }
    for name, call in transfers.items():
        one, other = (mib * MIB / 1e6 / each for each in await medians(call, mib * MIB, rounds))
        rows.append(
            (f"{name}, {mib} MiB", f"{one:.0f} MB/s", f"{other:.0f} MB/s", f"{other / one:.2f}")
        )
    print_table([("CALL", "STRAIGHT", "THROUGH THE API", "RATIO"), *rows])


async def weigh(layout: Layout, relayed: Relayed, path: str) -> None:
    """Against each service's memory before its first large transfer."""
    status = json.loads((layout.runtime / "status.json").read_text())
    pids = {service["name"]: service["pid"] for service in status["services"]}

    def resident_mib(name: str) -> float:
        text = Path(f"/proc/{pids[name]}/status").read_text()
        return int(text.partition("RssAnon:")[2].split()[0]) / 1024

    async def stall_a_read() -> None:
        async with aclosing(relayed.sandbox.files.stream(path)) as chunks:
            await anext(chunks)
            await asyncio.sleep(STALL_SECONDS)

    async def stall_output() -> None:
        process = await relayed.sandbox.start(["cat", path], stdin=False)
        await asyncio.sleep(STALL_SECONDS)
        await process.communicate(on_stdout=len)

    await relayed.run(["echo"])
    before, rows = {name: resident_mib(name) for name in pids}, []
    loads: dict[str, Work] = {
        "a write of 1 GiB": lambda: relayed.write(path, 1024),
        "a read of 1 GiB": lambda: relayed.read(path),
        "a stalled read": stall_a_read,
        "stalled output, then 1 GiB of it": stall_output,
    }
    for load, work in loads.items():
        task, added = asyncio.ensure_future(work()), dict.fromkeys(pids, 0.0)
        while not (await asyncio.wait([task], timeout=0.02))[0]:
            added = {name: max(added[name], resident_mib(name) - before[name]) for name in pids}
        task.result()
        most = [added.pop("api"), added.pop("dataplane"), max(added.values())]
        rows.append((load, *(f"{mib:.1f} MiB" for mib in most)))
    print_table([("ADDED AT THE PEAK OF", "API", "DATA PLANE", "ANY OTHER"), *rows])


async def copy_small_files(sandbox: AsyncSandbox, folder: Path) -> None:
    for number in range(SMALL_FILES):
        (path := folder / f"tree/{number // 20}/{number}").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(CHUNK[:4096])
    started = time.perf_counter()
    await sandbox.files.upload(folder / "tree", "/tmp/tree")
    uploaded = time.perf_counter()
    await sandbox.files.download("/tmp/tree", folder / "back")
    print(
        f"\n{SMALL_FILES} files of 4 KiB: up in {uploaded - started:.1f} s, "
        f"down in {time.perf_counter() - uploaded:.1f} s"
    )


async def measure(layout: Layout, rounds: int) -> None:
    async with AsyncClient() as client:
        async with await client.create() as sandbox:
            namespace = Namespace(layout.namespace(sandbox.id))
            with in_place_of_the_agent(namespace), TemporaryDirectory(dir="/dev/shm") as folder:
                print(f"{hardware()}, {rounds} rounds\n\nAn agent that runs natively\n")
                await weigh(layout, Relayed(sandbox), f"{layout.home}/large")
                (layout.home / "large").unlink()
                print()
                await compare(Direct(namespace), Relayed(sandbox), f"{folder}/file", 128, rounds)
        async with await client.create() as sandbox:
            print("\nAn emulated guest\n")
            direct = Direct(Namespace(layout.namespace(sandbox.id)))
            await compare(direct, Relayed(sandbox), "/tmp/file", 48, rounds)
            with TemporaryDirectory() as folder:
                await copy_small_files(sandbox, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = max(parser.parse_args().rounds, 1)
    # Its agent is behind a network card, which a namespace can stand in for.
    os.environ["SKERRY_VMM"] = "qemu"
    with own_stack(**NO_POOLS) as stack:
        stack.become_default()
        asyncio.run(measure(stack.layout, rounds))


if __name__ == "__main__":
    main()
