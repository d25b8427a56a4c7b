"""The nodes, indexed so that a placement looks at a few of them however many there are."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator
from typing import Generic, TypeVar

from skerry_services.controller import placement
from skerry_services.controller.placement import Candidate, Need

K = TypeVar("K", bound=Hashable)

# Of the nodes that hold a snapshot, or a kind of slot, a placement compares this many.
SAMPLE = 4


class Holders(Generic[K]):
    """The names of the nodes that hold each thing."""

    def __init__(self) -> None:
        self._names: dict[K, OrderedDict[str, None]] = {}

    def __iter__(self) -> Iterator[K]:
        return iter(self._names)

    def add(self, thing: K, name: str) -> None:
        self._names.setdefault(thing, OrderedDict())[name] = None

    def remove(self, thing: K, name: str) -> None:
        del self._names[thing][name]
        if not self._names[thing]:
            del self._names[thing]

    def all(self, thing: K) -> Collection[str]:
        return self._names.get(thing, ())

    def sample(self, thing: K) -> list[str]:
        """The next few in turn, so that a popular thing's load is spread over all that hold it."""
        names = list(itertools.islice(self.all(thing), SAMPLE))
        for name in names:
            self._names[thing].move_to_end(name)
        return names


class Index:
    """Like nodes stand in one line, by free memory. A fleet has few lines, whatever its size."""

    def __init__(self) -> None:
        self.snapshots = Holders[str]()
        self._nodes: dict[str, tuple[Candidate, Hashable]] = {}
        self._lines: dict[Hashable, list[tuple[int, str]]] = {}

    def put(self, node: Candidate) -> None:
        self.remove(node.name)
        if not node.is_leaving:
            key = node.fingerprint, node.vcpus, placement.standing(node)
            self._nodes[node.name] = node, key
            bisect.insort(self._lines.setdefault(key, []), (node.free_memory_mib, node.name))

    def remove(self, name: str) -> None:
        if name in self._nodes:
            node, key = self._nodes.pop(name)
            line = self._lines[key]
            del line[bisect.bisect_left(line, (node.free_memory_mib, name))]
            if not line:
                del self._lines[key]

    def shortlist(self, need: Need) -> list[Candidate]:
        """The freest able node of each line, and some able ones that hold the snapshots.

        So it has one that fits if any does, and is empty only if no node is able.
        """
        found = {}
        for line in self._lines.values():
            first = self._nodes[line[-1][1]][0]
            if need.fingerprint in (None, first.fingerprint) and first.vcpus >= need.vcpus:
                for _, name in reversed(line):
                    if placement.is_able(need, node := self._nodes[name][0]):
                        found[name] = node
                        break
        for id in need.snapshots:
            for name in self.snapshots.sample(id):
                if name in self._nodes and placement.is_able(need, node := self._nodes[name][0]):
                    found[name] = node
        return list(found.values())
