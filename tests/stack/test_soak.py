"""Concurrent clients, while services are killed, PostgreSQL restarts and the store is away.

`TESTS_SEED` draws another run. With `-s` it prints its figures.
"""

import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from tenacity import RetryError

from skerry import errors
from skerry_services.controller.objects import is_skerrys
from skerry_services.volume import mounting
from skerry_stack import identities
from tests.support import s3
from tests.support.soak import Budget, Faults, Worker
from tests.support.stack import Stack
from tests.support.waiting import eventually

SEED = int(os.environ.get("TESTS_SEED", "1"))
CLIENTS = 4
SERVICES = ["postgres", "api", "controller", "credential", "vm", "template", "volume", "network"]
SERVICES += ["dataplane", "gateway"]
# How far each may be from where it began. Pools of connections and of memory grow with their use.
SLACK = {"descriptors": 12, "memory_mib": 64, "pool_mib": 8}


@pytest.fixture(scope="module")
def store(seaweedfs, tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3"), "soak") as store:
        yield store


@pytest.fixture(scope="module")
def stack(tmp_path_factory, internet, store):
    home = tmp_path_factory.mktemp("soak")
    stack = Stack(home, internet=internet, object_store_url="s3://soak", warm_slots=2)
    stack.env |= store.env
    # Its pool is measured, so it has a filesystem of its own even where the home is on btrfs.
    identities.uid_base(stack.layout)
    mounting._format(home / "pool.btrfs", 32 << 30)
    with stack.running():
        yield stack


@pytest.fixture(scope="module")
def anchor(stack):
    """It lives through everything, and its checkpoint keeps the template in the store."""
    with stack.client.create() as box:
        box.checkpoint()
        yield box


def counts(stack, store):
    """What must return to just where it began."""
    stems = {key.rpartition(".")[0] for key in store.keys("soak") if is_skerrys(key)}
    traces = (Path(each).parent.name for each in stack.sandbox_traces() if each.startswith("/"))
    return {
        "processes": sum("postgres: " not in argv for _, argv in stack.processes().values()),
        **Counter(traces),
        "snapshots": len(stack.snapshots()),
        "scratch": len(list(stack.layout.pool.glob("scratch/*"))),
        "stored": len(stems),
    }


def btrfs(*arguments):
    return subprocess.check_output(["btrfs", *arguments], text=True)


def pool_mib(pool):
    """Without what only a live VM holds: its memory, which the host writes out as it sees fit."""

    def exclusive_bytes(subvolume):
        return int(btrfs("qgroup", "show", "--raw", "-f", subvolume).splitlines()[-1].split()[2])

    def unless_written_meanwhile():
        btrfs("filesystem", "sync", pool)
        used_bytes = shutil.disk_usage(pool).used
        own_bytes = sum(map(exclusive_bytes, pool.glob("disks/*")))
        btrfs("filesystem", "sync", pool)
        return shutil.disk_usage(pool).used == used_bytes and used_bytes - own_bytes

    assert pool.is_mount()
    btrfs("subvolume", "sync", pool)
    btrfs("quota", "enable", pool)
    btrfs("quota", "rescan", "-w", pool)
    found_bytes = eventually(unless_written_meanwhile)
    btrfs("quota", "disable", pool)
    return found_bytes >> 20


def sizes(stack):
    eventually(lambda: stack.client.nodes.list()[0].warm_slots == 2)
    found = {("pool_mib", "node"): pool_mib(stack.layout.pool)}
    for name in SERVICES:
        descriptors = Path(f"/proc/{stack.service(name)['pid']}/fd").iterdir()
        found["descriptors", name] = len(list(descriptors))
        found["memory_mib", name] = stack.resident_kib(name) >> 10
    return found


@contextmanager
def refusing(url):
    """In the sealed world's own firewall."""
    rule = f"tcp dport {urlsplit(url).port} reject with tcp reset"
    chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
    subprocess.run(["nft", "-f", "-"], input=f"table ip outage {{ {chain}; }}".encode(), check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete", "table", "ip", "outage"], check=True)


def cause(fault, stack, store, anchor):
    if fault == "store outage":
        with refusing(store.env["AWS_ENDPOINT"]):
            for _ in range(2):
                with pytest.raises(errors.UnavailableError, match="the object store failed"):
                    anchor.checkpoint()
    elif fault == "postgres restart":
        os.kill(pid := stack.service("postgres")["pid"], signal.SIGINT)
        eventually(lambda: stack.service("postgres")["pid"] != pid)
    else:
        stack.kill(fault)
    stack.wait_until_well()


def work(workers, budget, meanwhile=lambda is_over: None):
    with ThreadPoolExecutor(len(workers)) as pool:
        running = [pool.submit(worker.work, budget) for worker in workers]
        try:
            meanwhile(lambda: any(each.done() for each in running))
        except BaseException:
            budget.left = 0
            raise
        for each in running:
            each.result()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("operations", "kills"), [(80, 3), pytest.param(1200, 20, marks=pytest.mark.long)]
)
def test_nothing_acknowledged_is_lost_and_nothing_is_left(stack, store, anchor, operations, kills):
    """A killed service forgets what it had leaked, so the last third has no faults."""
    chance, faults, began = random.Random(SEED), Faults(), time.monotonic()
    workers = [Worker(stack, faults, f"worker-{number}", SEED) for number in range(CLIENTS)]
    plan = [*chance.sample(SERVICES * 2, kills), "postgres restart", "store outage"]
    chance.shuffle(plan)
    eventually(lambda: stack.client.nodes.list()[0].warm_slots == 2)
    counts_before, sizes_before = counts(stack, store), sizes(stack)
    # Its heap may still be as large as a template's upload made it, and a leak could hide in that.
    stack.kill("controller")
    stack.wait_until_well()
    sizes_before["memory_mib", "controller"] = stack.resident_kib("controller") >> 10

    def break_things(is_over):
        for number, fault in enumerate(plan, 1):
            due = total * (1 - number / (len(plan) + 1))
            eventually(lambda due=due: rough.left <= due or is_over(), seconds=600)
            with faults.during(fault):
                cause(fault, stack, store, anchor)

    rough = Budget(total := operations * 2 // 3)
    work(workers, rough, break_things)
    work(workers, Budget(operations - total))
    with ThreadPoolExecutor() as pool:
        list(pool.map(Worker.check_and_clear_away, workers))

    assert [box.id for box in stack.client.list()] == [anchor.id]
    assert anchor.run("echo alive").stdout == "alive\n"
    with suppress(RetryError):
        eventually(lambda: counts(stack, store) == counts_before)
    assert counts(stack, store) == counts_before
    grown = {key: size - sizes_before[key] for key, size in sizes(stack).items()}
    done = sum((worker.done for worker in workers), Counter())
    failed = sum((worker.failed for worker in workers), Counter())
    print(f"{time.monotonic() - began:.0f} s", done, failed, faults.seen, grown, sep="\n")
    assert {key: by for key, by in grown.items() if by > SLACK[key[0]]} == {}
    assert done.total() > operations * 0.7
