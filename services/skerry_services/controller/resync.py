"""Compares what a node says it has with what it should have."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from skerry.internal.v1.controller_pb2 import SandboxReport
from skerry_store.lifecycle import HAS_VM
from skerry_store.sandboxes import Sandbox

LOST = "its node no longer has it"


@dataclass
class Differences:
    # Recorded sandboxes whose VM is gone, each with the cause.
    died: list[tuple[Sandbox, str]] = field(default_factory=list)
    # Copies on the node that no record wants there.
    stale: list[str] = field(default_factory=list)


def compare(recorded: Iterable[Sandbox], reported: Iterable[SandboxReport]) -> Differences:
    reports = {report.sandbox_id: report for report in reported}
    differences = Differences()
    for sandbox in recorded:
        report = reports.pop(sandbox.id, None)
        if sandbox.state not in HAS_VM:
            continue  # Failed already, or about to be started or removed in any case.
        if report and report.failure:
            differences.died.append((sandbox, report.failure))
        elif not report or report.generation != sandbox.generation:
            differences.died.append((sandbox, LOST))
    differences.stale.extend(reports)
    return differences
