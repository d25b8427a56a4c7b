"""Chooses a node for a sandbox, or says exactly why none will do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from skerry.errors import (
    NO_CAPACITY,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    quoted,
)
from skerry.internal.v1.controller_pb2 import Slot, SlotKind
from skerry_store.sandboxes import Spec
from skerry_store.snapshots import Snapshot


@dataclass(frozen=True)
class Candidate:
    name: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    free_memory_mib: int
    # The smallest disk of each template that the node holds.
    templates: Mapping[str, int]
    fingerprint: str


def for_template(spec: Spec, nodes: Sequence[Candidate]) -> Sequence[Candidate]:
    known = sorted({name for node in nodes for name in node.templates})
    holders = [node for node in nodes if spec.template in node.templates]
    if nodes and not holders:
        raise NotFoundError(
            f"template {quoted(spec.template)} does not exist; choose from: {', '.join(known)}",
            "TEMPLATE_NOT_FOUND",
        )
    fitting = [node for node in holders if node.templates[spec.template] <= spec.disk_mib]
    if holders and not fitting:
        smallest = min(node.templates[spec.template] for node in holders)
        raise InvalidArgumentError(
            f"disk_mib cannot be {spec.disk_mib}; this template needs at least {smallest}",
            "OUT_OF_LIMITS",
        )
    return fitting


def for_memory_of(snapshot: Snapshot, nodes: Sequence[Candidate]) -> Sequence[Candidate]:
    able = [node for node in nodes if node.fingerprint == snapshot.fingerprint]
    if nodes and not able:
        raise FailedPreconditionError(
            f"its memory was saved under {snapshot.fingerprint}, and node {nodes[0].name} has "
            f"{nodes[0].fingerprint}; a cold boot keeps its files",
            "INCOMPATIBLE_SNAPSHOT",
        )
    return able


def choose_slot(kind: SlotKind, stock: Iterable[tuple[Candidate, Sequence[Slot]]]) -> str:
    """The id of a warm slot before a spare, and then the oldest on the node with the most room."""
    fitting = [
        (slot.is_warm, node.free_memory_mib, -position, slot.id)
        for node, slots in stock
        if node.free_memory_mib >= kind.shape.memory_mib
        for position, slot in enumerate(slots)
        if slot.kind == kind
    ]
    return max(fitting)[-1] if fitting else ""


def choose(spec: Spec, nodes: Sequence[Candidate], preferred: str | None = None) -> Candidate:
    """Of the nodes that fit, the preferred one if it has room, or the one with the most."""
    if not nodes:
        raise UnavailableError("no node is connected; see `skerry status`", "NO_NODE")
    for size in ("vcpus", "memory_mib", "disk_mib"):
        wanted, largest = getattr(spec, size), max(getattr(node, size) for node in nodes)
        if wanted > largest:
            raise FailedPreconditionError(
                f"no node can give {size}={wanted}; ask for at most {largest}", "NO_NODE_FITS"
            )
        nodes = [node for node in nodes if getattr(node, size) >= wanted]
    for node in nodes:
        if node.name == preferred and node.free_memory_mib >= spec.memory_mib:
            return node
    best = max(nodes, key=lambda node: (node.free_memory_mib, node.name))
    if best.free_memory_mib < spec.memory_mib:
        raise ResourceExhaustedError(
            f"no node has {spec.memory_mib} MiB of memory free (the most is "
            f"{max(best.free_memory_mib, 0)}); try again, delete a sandbox or ask for less",
            NO_CAPACITY,
        )
    return best
