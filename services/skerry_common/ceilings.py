"""What is left of a policy's rules under a project's ceiling. It does no I/O.

Each piece lies within one rule of the policy and one of the ceiling, so whatever a piece allows,
both allow.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from ipaddress import IPv4Network
from itertools import islice

from skerry import limits
from skerry_common.paths import Path
from skerry_common.rules import ANYWHERE, Mode, Rule

# Every request is judged against each piece. The rest are dropped, and so allow nothing.
MAX_PIECES = 4 * limits.MAX_RULES


def narrow(allow: Iterable[Rule], ceiling: Sequence[Rule]) -> list[Rule]:
    """In the order of `allow`, and for each of those with the least read first."""
    bounds = sorted(ceiling, key=lambda bound: bound.mode.value, reverse=True)
    pieces = (_overlap(rule, bound) for rule in allow for bound in bounds)
    return list(islice(filter(None, pieces), MAX_PIECES))


def common_host(rule: Rule, bound: Rule) -> str | IPv4Network | None:
    """A name and an address have nothing in common, as any site may answer at an address."""
    for inner, outer in ((rule, bound), (bound, rule)):
        if inner.network and outer.network and inner.network.subnet_of(outer.network):
            return inner.network
        if inner.network and outer.pattern == ANYWHERE and outer.mode == Mode.TCP:
            return inner.network
        if inner.pattern and outer.covers_name(inner.pattern):
            return inner.pattern
    return None


def _overlap(rule: Rule, bound: Rule) -> Rule | None:
    if not (host := common_host(rule, bound)):
        return None
    ports = tuple(islice(_common_ports(rule.ports, bound.ports), limits.MAX_RULES))
    methods = (rule.methods or bound.methods) & (bound.methods or rule.methods)
    paths = sorted(filter(None, (rule.path, bound.path)), key=_depth)
    if (
        (not ports and (rule.ports or bound.ports))
        or (not methods and (rule.methods or bound.methods))
        or (paths and not paths[-1].is_surely_under(paths[0]))
    ):
        return None
    return replace(
        rule,
        pattern=host if isinstance(host, str) else "",
        network=None if isinstance(host, str) else host,
        ports=ports,
        methods=methods,
        path=paths[-1] if paths else None,
        mode=min(rule.mode, bound.mode, key=lambda mode: mode.value),
    )


def _common_ports(ours: Sequence[range], theirs: Sequence[range]) -> Iterator[range]:
    if not (ours and theirs):
        return iter(ours or theirs)
    both = (range(max(a.start, b.start), min(a.stop, b.stop)) for a in ours for b in theirs)
    return filter(None, both)


def _depth(path: Path) -> int:
    return len(path.strict)
