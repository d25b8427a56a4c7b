"""Placement among 1,000 SIMULATED hosts beside 10, and the creates that the control side sustains.

The API, the controller, PostgreSQL and the hosts' streams are real. No VM is started.

sudo .venv/bin/python -m benchmarks.placement
"""

import argparse
import asyncio
import itertools
import statistics
import subprocess
import sys
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import simulated_hosts
from benchmarks.simulated_hosts import POOLED
from skerry import Client
from skerry.v1 import sandbox_pb2 as pb
from skerry.v1.sandbox_pb2_grpc import SandboxServiceStub
from skerry_common import ids
from skerry_common.calling import dial
from skerry_services.controller.fleet import Fleet, Session
from skerry_services.controller.offers import Offers
from skerry_services.controller.placement import Need
from skerry_stack import status
from skerry_stack.bench import usage
from skerry_stack.bench.host import hardware
from skerry_stack.bench.stacks import OwnStack, own_stack, reserved_address

FEW, MANY = 10, 1000
# Ten times the average rate of a million a day.
TARGET_RATE = 116
CALLERS = 32
# Each create is followed by the delete of the sandbox that was made this many before it.
ALIVE = 300
TRACED = 100
DECISIONS = 2000
ROUNDS = 15
# No host has a slot of this size.
UNPOOLED_MIB = 2 * POOLED.shape.memory_mib
CONTROL = ("api", "controller", "postgres")


@dataclass
class Side:
    """A control side with its hosts. Its callers use the API's stubs, as an SDK would cost more."""

    stack: OwnStack
    hosts_pid: int
    alive: deque[str] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self._api = SandboxServiceStub(dial(self.stack.environment["SKERRY_API_LISTEN"]))
        self._key = (("authorization", f"Bearer {self.stack.connection.api_key}"),)

    async def create(self, memory_mib: int) -> str:
        sandbox = pb.Sandbox(memory_mib=memory_mib)
        request = pb.CreateSandboxRequest(sandbox=sandbox, request_id=str(uuid.uuid4()))
        id = (await self._api.CreateSandbox(request, metadata=self._key)).id
        self.alive.append(id)
        return id

    async def churn(self, memory_mib: int) -> None:
        await self.create(memory_mib)
        if len(self.alive) > ALIVE:
            id = self.alive.popleft()
            request = pb.DeleteSandboxRequest(sandbox=id, request_id=str(uuid.uuid4()))
            await self._api.DeleteSandbox(request, metadata=self._key)

    async def span_microseconds(self, memory_mib: int, name: str) -> float:
        request = pb.GetSandboxTraceRequest(sandbox=await self.create(memory_mib))
        trace = await self._api.GetSandboxTrace(request, metadata=self._key)
        (span,) = (each for each in trace.spans if each.name.endswith(name))
        return (span.end_time.ToNanoseconds() - span.start_time.ToNanoseconds()) / 1000

    def cpu_seconds(self) -> Counter[str]:
        running = status.read(self.stack.layout.home)
        assert running
        names = {each.pid: each.name for each in running.services} | {running.pid: "supervisor"}
        used: dict[str, float] = {"hosts": usage.cpu_seconds([self.hosts_pid])[self.hosts_pid]}
        used["callers"] = time.process_time()
        for pid, seconds in usage.cpu_seconds(usage.service_pids(self.stack.layout)).items():
            name = names.get(pid, "postgres")
            used[name] = used.get(name, 0) + seconds
        return Counter(used)


@contextmanager
def control_side(hosts: int) -> Iterator[tuple[OwnStack, int]]:
    with ExitStack() as held:
        addresses = {
            name: held.enter_context(reserved_address())
            for name in ("controller_listen", "credential_listen")
        }
        stack = held.enter_context(own_stack("--no-node", **addresses))
        with Client(stack.connection.url, stack.connection.api_key) as client:
            token = client.cluster.create_join_token(reusable=True).token
        argv = sys.executable, "-m", simulated_hosts.__name__, str(hosts)
        pipe, root = subprocess.PIPE, Path(__file__).parents[1]
        process = held.enter_context(
            subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True, cwd=root)
        )
        held.callback(process.kill)
        print(token, file=process.stdin, flush=True)
        if not (process.stdout and process.stdout.readline()):
            sys.exit("the simulated hosts could not join")
        yield stack, process.pid


def decisions(hosts: int) -> dict[str, Callable[[], None]]:
    """The controller's own code, alone. Each takes memory and gives some back, as creates do."""
    fleet, template = Fleet(), ids.new("snp")
    for number in range(hosts):
        hello = simulated_hosts.describe(number)
        hello.load.snapshots_gained.extend(ids.new("snp") for _ in range(100))
        hello.load.snapshots_gained.extend([template] if number % 2 else [])
        fleet.add(Session(hello))
    offers, serial = Offers(None, fleet, None), itertools.count()  # type: ignore[arg-type]
    placed: deque[tuple[Session, str]] = deque()

    def place(need: Need) -> None:
        placed.append((fleet.choose(need), str(next(serial))))
        placed[-1][0].reserve(placed[-1][1], need.memory_mib)
        if len(placed) > 20 * hosts:
            session, id = placed.popleft()
            session.release(id)

    sizes = POOLED.shape.vcpus, UNPOOLED_MIB, POOLED.disk_mib
    plain = Need(*sizes, template=POOLED.template)
    fingerprint = simulated_hosts.MACHINES[0][0]
    restore = Need(*sizes, fingerprint=fingerprint, snapshots=frozenset([template]))
    for _ in range(20 * hosts):
        place(plain)
    return {
        "a warm slot": lambda: offers.take_back(offers.offer(POOLED).slot_id),
        "a node": lambda: place(plain),
        "a node for a snapshot that half hold": lambda: place(restore),
    }


def show_pair(name: str, few: list[float], many: list[float]) -> None:
    among_few, among_many = statistics.median(few), statistics.median(many)
    print(f"  {name:42} {among_few:7.0f} {among_many:7.0f} µs {among_many / among_few:6.2f}")


def compare_decisions() -> None:
    def cpu_microseconds(decide: Callable[[], None]) -> float:
        began = time.thread_time()
        for _ in range(DECISIONS):
            decide()
        return (time.thread_time() - began) / DECISIONS * 1e6

    few, many = decisions(FEW), decisions(MANY)
    for name in few:
        turns = [(cpu_microseconds(few[name]), cpu_microseconds(many[name])) for _ in range(ROUNDS)]
        show_pair(f"CPU to choose {name}", *map(list, zip(*turns, strict=True)))


async def compare_spans(few: Side, many: Side) -> None:
    for span, memory_mib in (("OfferSlot", POOLED.shape.memory_mib), ("place", UNPOOLED_MIB)):
        turns = [
            [await side.span_microseconds(memory_mib, span) for side in (few, many)]
            for _ in range(TRACED)
        ]
        show_pair(f"the controller's `{span}` span", *map(list, zip(*turns, strict=True)))


async def sustain(side: Side, seconds: float) -> None:
    """Every second create finds a warm slot. One that fails ends the run."""
    sizes, done = itertools.cycle((POOLED.shape.memory_mib, UNPOOLED_MIB)), 0

    async def call(goes_on: Callable[[], bool]) -> None:
        nonlocal done
        while goes_on():
            await side.churn(next(sizes))
            done += 1

    await asyncio.gather(*(call(lambda: len(side.alive) < ALIVE) for _ in range(CALLERS)))
    before, began, done = side.cpu_seconds(), time.monotonic(), 0
    await asyncio.gather(
        *(call(lambda: time.monotonic() < began + seconds) for _ in range(CALLERS))
    )
    elapsed, used = time.monotonic() - began, side.cpu_seconds() - before
    print(f"  {done / elapsed:.0f} creates a second, each with a delete (target: {TARGET_RATE})")
    print(f"  {used.total() / elapsed:.2f} cores were used by these, in ms for each create:")
    for name in (*CONTROL, "hosts", "callers"):
        cores = used[name] / done * TARGET_RATE
        print(f"  {name:>12} {used[name] / done * 1000:6.2f}, or {cores:.2f} cores at the target")


async def rest(side: Side, seconds: float) -> None:
    before = side.cpu_seconds()
    await asyncio.sleep(seconds)
    used = side.cpu_seconds() - before
    shares = ", ".join(f"{name} {used[name] / seconds:.2f}" for name in (*CONTROL, "hosts"))
    print(f"  cores with no creates: {shares}")


async def measure(seconds: float) -> None:
    print(f"SIMULATED hosts, on {hardware()}")
    print(f"{'Placement, among':44} {FEW:7} {MANY:7}     ratio (target: 2)")
    compare_decisions()
    with control_side(FEW) as small, control_side(MANY) as large:
        sides = {FEW: Side(*small), MANY: Side(*large)}
        await compare_spans(*sides.values())
        for count, side in sides.items():
            print(f"With {count} hosts")
            await rest(side, 4)
            await sustain(side, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of creates, for each fleet")
    asyncio.run(measure(parser.parse_args().seconds))
