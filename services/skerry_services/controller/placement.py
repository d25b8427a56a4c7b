"""Chooses a node for a sandbox, or says exactly why none will do."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from skerry.errors import (
    NO_CAPACITY,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    SkerryError,
    UnavailableError,
    quoted,
)
from skerry.internal.v1.common_pb2 import DISK_PRESSURE_FULL, DISK_PRESSURE_LOW, DiskPressure
from skerry.internal.v1.controller_pb2 import Slot

# At each of these, a node's free memory counts for half as much.
_BUSY_PERCENTS = (50, 80)
# How many times its free memory counts, if it has nothing to fetch.
_HOLDER_WEIGHT = 4
_MOST_NAMED = 5


@dataclass(frozen=True, slots=True)
class Need:
    vcpus: int
    memory_mib: int
    disk_mib: int
    # One that nodes have of their own, and cannot fetch.
    template: str = ""
    # What saved the memory that it starts from.
    fingerprint: str | None = None
    # What a node would fetch unless it held them: the sandbox's own, and its volumes'.
    snapshots: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    free_memory_mib: int
    # The smallest disk of each template that the node holds.
    templates: Mapping[str, int]
    fingerprint: str
    is_leaving: bool
    cpu_percent: int
    free_disk_mib: int
    disk_pressure: DiskPressure.ValueType
    snapshots: Set[str]

    @property
    def cpu_weight(self) -> float:
        busy, very_busy = _BUSY_PERCENTS
        return 1 if self.cpu_percent < busy else 0.5 if self.cpu_percent < very_busy else 0.25


@dataclass(frozen=True)
class _Rule:
    admits: Callable[[Need, Candidate], bool]
    # It is given the nodes that the earlier rules admitted.
    refusal: Callable[[Need, Sequence[Candidate]], SkerryError]


def choose(need: Need, nodes: Sequence[Candidate]) -> Candidate:
    """The best node that fits. A refusal names the rule that the last of them failed."""
    for rule in (*_LASTING_RULES, *_PASSING_RULES):
        admitted = [node for node in nodes if rule.admits(need, node)]
        if not admitted:
            raise rule.refusal(need, nodes)
        nodes = admitted
    return max(nodes, key=lambda node: _rank(need, node))


def choose_slot(need: Need, stock: Iterable[tuple[Candidate, Slot]]) -> tuple[str, Slot] | None:
    """Returns it with its node's name. A warm slot comes before a spare, wherever it is."""
    fitting = [(node, slot) for node, slot in stock if not node.is_leaving and has_room(need, node)]
    if not fitting:
        return None
    node, slot = max(fitting, key=lambda each: (each[1].is_warm, _rank(need, each[0])))
    return node.name, slot


def is_able(need: Need, node: Candidate) -> bool:
    """Whether it would fit, given room."""
    return all(rule.admits(need, node) for rule in _LASTING_RULES)


def has_room(need: Need, node: Candidate) -> bool:
    return _has_disk(need, node) and _has_memory(need, node)


def standing(node: Candidate) -> tuple[object, ...]:
    """Of able nodes that have this in common and hold nothing, the freest is always the best."""
    return node.disk_pressure, node.cpu_weight


def explain(need: Need, node: Candidate) -> str:
    return (
        f"{node.free_memory_mib} MiB of memory and {node.free_disk_mib} MiB of disk free, CPU at "
        f"{node.cpu_percent}%, {_held(need, node)} of {len(need.snapshots)} snapshots held"
    )


def _rank(need: Need, node: Candidate) -> tuple[bool, float, str]:
    room = node.free_memory_mib * node.cpu_weight
    if need.snapshots:
        room *= 1 + (_HOLDER_WEIGHT - 1) * _held(need, node) / len(need.snapshots)
    return node.disk_pressure != DISK_PRESSURE_LOW, room, node.name


def _held(need: Need, node: Candidate) -> int:
    return sum(id in node.snapshots for id in need.snapshots)


def _has_disk(need: Need, node: Candidate) -> bool:
    return node.disk_pressure != DISK_PRESSURE_FULL


def _has_memory(need: Need, node: Candidate) -> bool:
    return node.free_memory_mib >= need.memory_mib


def _no_node(need: Need, nodes: Sequence[Candidate]) -> SkerryError:
    cause = "every connected node is leaving" if nodes else "no node is connected"
    return UnavailableError(f"{cause}; see `skerry status`", "NO_NODE")


def _incompatible(need: Need, nodes: Sequence[Candidate]) -> SkerryError:
    return FailedPreconditionError(
        f"its memory was saved under {need.fingerprint}, and the nodes that take sandboxes have "
        f"{_some(node.fingerprint for node in nodes)}; a cold boot keeps its files",
        "INCOMPATIBLE_SNAPSHOT",
    )


def _no_template(need: Need, nodes: Sequence[Candidate]) -> SkerryError:
    known = _some(name for node in nodes for name in node.templates)
    return NotFoundError(
        f"template {quoted(need.template)} does not exist; choose from: {known}",
        "TEMPLATE_NOT_FOUND",
    )


def _disk_too_small(need: Need, nodes: Sequence[Candidate]) -> SkerryError:
    smallest = min(node.templates[need.template] for node in nodes)
    return InvalidArgumentError(
        f"disk_mib cannot be {need.disk_mib}; this template needs at least {smallest}",
        "OUT_OF_LIMITS",
    )


def _too_large(size: str) -> Callable[[Need, Sequence[Candidate]], SkerryError]:
    return lambda need, nodes: FailedPreconditionError(
        f"no node can give {size}={getattr(need, size)}; ask for at most "
        f"{max(getattr(node, size) for node in nodes)}",
        "NO_NODE_FITS",
    )


def _no_disk(need: Need, nodes: Sequence[Candidate]) -> SkerryError:
    return ResourceExhaustedError(
        "no node that could run it has enough of its disk free; delete sandboxes or free some "
        "space",
        "DISK_FULL",
    )


def _no_memory(need: Need, nodes: Sequence[Candidate]) -> SkerryError:
    most = max(0, *(node.free_memory_mib for node in nodes))
    return ResourceExhaustedError(
        f"no node has {need.memory_mib} MiB of memory free (the most is {most}); try again, "
        "delete a sandbox or ask for less",
        NO_CAPACITY,
    )


def _some(texts: Iterable[str]) -> str:
    distinct = sorted(set(texts))
    more = f" and {len(distinct) - _MOST_NAMED} more" if len(distinct) > _MOST_NAMED else ""
    return ", ".join(distinct[:_MOST_NAMED]) + more


_LASTING_RULES = (
    _Rule(lambda need, node: not node.is_leaving, _no_node),
    _Rule(lambda need, node: need.fingerprint in (None, node.fingerprint), _incompatible),
    _Rule(lambda need, node: not need.template or need.template in node.templates, _no_template),
    _Rule(
        lambda need, node: not need.template or node.templates[need.template] <= need.disk_mib,
        _disk_too_small,
    ),
    _Rule(lambda need, node: node.vcpus >= need.vcpus, _too_large("vcpus")),
    _Rule(lambda need, node: node.memory_mib >= need.memory_mib, _too_large("memory_mib")),
    _Rule(lambda need, node: node.disk_mib >= need.disk_mib, _too_large("disk_mib")),
)
# What waiting may cure.
_PASSING_RULES = (_Rule(_has_disk, _no_disk), _Rule(_has_memory, _no_memory))
