"""A create and a command through E2B's SDK, beside the same through Skerry's own.

sudo .venv/bin/python -m benchmarks.e2b_sdk
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version

from e2b import Sandbox

from skerry import Client
from skerry_services.vm.pools import STANDING_SLOTS
from skerry_stack.bench.host import hardware
from skerry_stack.bench.stacks import NO_POOLS, OwnStack, own_stack

# In place of the login shell that E2B's SDK asks for, whose profile would hide any difference.
SHELL = ["/bin/sh", "-c"]
COMMAND = "echo ready"
REST_SECONDS = 1.5
TARGET = 1.3

# A sandbox's way to run the command, and its way to be deleted.
Made = tuple[Callable[[], str], Callable[[], object]]


def through_e2b() -> Made:
    sandbox = Sandbox.create()
    return lambda: sandbox.commands.run(COMMAND, shell=SHELL).stdout, sandbox.kill


def measure(client: Client, rounds: int, slots: int) -> None:
    def through_skerry() -> Made:
        sandbox = client.create(user="user", allow=["*"])
        return lambda: sandbox.run([*SHELL, COMMAND]).stdout, sandbox.delete

    sides = [through_skerry, through_e2b]
    samples: dict[str, dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    # The first round opens connections and makes the base snapshot, and is not counted.
    for number in range(rounds + 1):
        for side in sides if number % 2 else reversed(sides):
            while number and client.nodes.list()[0].warm_slots < slots:
                time.sleep(0.2)
            time.sleep(REST_SECONDS)
            started = time.perf_counter()
            run, delete = side()
            created = time.perf_counter()
            first, ran = run(), time.perf_counter()
            second, ran_again = run(), time.perf_counter()
            delete()
            if first != second or first != "ready\n":
                sys.exit(f"the command printed {first!r} and {second!r}")
            spans = {"create and run": ran - started, "create": created - started}
            for name, seconds in (spans | {"a further run": ran_again - ran}).items():
                samples[name][side] += [seconds] if number else []
    for name, by_side in samples.items():
        own, theirs = (statistics.median(by_side[side]) * 1000 for side in sides)
        print(f"  {name:15} Skerry {own:6.1f} ms   E2B {theirs:6.1f} ms   {theirs / own:.2f}")


def point_at(stack: OwnStack) -> None:
    command = [sys.executable, "-m", "skerry.cli", "env", "--json"]
    os.environ.update(json.loads(subprocess.check_output(command, env=stack.environment)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    print(f"{hardware()}; e2b {version('e2b')}; the target for create and run is {TARGET}")
    for title, settings in (("from a warm pool", {}), ("with no pool", NO_POOLS)):
        with own_stack(**settings) as stack, Client(**vars(stack.connection)) as client:
            point_at(stack)
            print(f"{title}, on {client.nodes.list()[0].vmm}")
            measure(client, rounds, 0 if settings else STANDING_SLOTS)


if __name__ == "__main__":
    main()
