"""What metrics cost: to start, for each create, and for a scrape of a leader with made-up nodes.

It needs no root and no stack. Figures are this process's CPU time.
"""

import time
from collections.abc import Callable

from skerry.v1.trace_pb2 import Trace
from skerry_common import telemetry
from skerry_services.api import create_metrics
from skerry_services.controller.gauges import Gauges
from skerry_store.census import Node

_ROUNDS = 2000


def cpu_ms(work: Callable[[], object], rounds: int = 1) -> float:
    started = time.process_time()
    for _ in range(rounds):
        work()
    return (time.process_time() - started) * 1000 / rounds


def trace_of_a_miss() -> Trace:
    with telemetry.collecting() as trace, telemetry.span("create"):
        for phase in ("authenticate", "record", "place", "template", "network", "disk", "policy"):
            with telemetry.span(phase), telemetry.span("call"):
                pass
        for phase in ("vmm_start", "restore", "wake"):
            with telemetry.span("call"), telemetry.span(phase):
                pass
    return trace


def main() -> None:
    def start() -> None:
        telemetry.configure("benchmark", for_prometheus=True)
        import skerry_common.probes  # noqa: F401

    print(f"start: {cpu_ms(start):.0f} ms")
    from prometheus_client import generate_latest

    trace, create = trace_of_a_miss(), create_metrics.Create(True, 0.1, "firecracker", None)
    spans_ms = cpu_ms(trace_of_a_miss, _ROUNDS)
    record_ms = cpu_ms(lambda: create_metrics.record(create, trace), _ROUNDS)
    print(f"a create: {record_ms:.2f} ms, or {record_ms / spans_ms:.2f} of what its spans cost")
    gauges = Gauges()
    for count in (10, 100, 1000):
        gauges.nodes = [
            Node(f"n{i}", True, False, False, 2, 8, 4096, 4, 2048) for i in range(count)
        ]
        states = ("running", "paused")
        gauges.sandboxes = {(state, node.name): 2 for node in gauges.nodes for state in states}
        print(f"a scrape with {count} nodes: {cpu_ms(generate_latest, 10):.0f} ms")


if __name__ == "__main__":
    main()
