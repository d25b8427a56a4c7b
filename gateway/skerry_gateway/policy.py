"""Every decision about what a sandbox may reach. It does no I/O.

A deny rule wins over every allow rule. Among the allow rules that name a host, the most specific
decides how much of the connection is read.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from ipaddress import IPv4Address

from skerry_common import ceilings
from skerry_common.paths import Path
from skerry_common.rules import ANYWHERE, Mode, Rule
from skerry_gateway.refusal import Refusal


class Speech(Enum):
    """What a connection's first bytes look like."""

    TLS = auto()
    HTTP = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class Opening:
    """A connection, as the guest made it."""

    address: IPv4Address
    port: int
    # The gateway's own findings on that address: whether it is public, whether it may be contacted
    # at all, and the names under tcp:// rules that resolve to it.
    is_public: bool
    is_open: bool
    known_as: tuple[str, ...] = ()
    speech: Speech = Speech.OTHER
    # From the ClientHello.
    name: str = ""


@dataclass(frozen=True, slots=True)
class Destination:
    """Where an allowed connection goes: to `address`, or else to what `name` resolves to."""

    rule: Rule
    name: str
    port: int
    address: IPv4Address | None = None

    @property
    def host(self) -> str:
        return self.name or str(self.address)

    @property
    def is_public_only(self) -> bool:
        return self.rule.is_broad


@dataclass(frozen=True)
class Action:
    """What an HTTP request asks for. It can be long, so it is read once for all of the rules."""

    # Its method, and any that its headers ask the server to use instead.
    methods: Collection[str]
    path: str

    @cached_property
    def read_path(self) -> Path | None:
        return Path.read(self.path) if self.path[:1] == "/" else None

    @cached_property
    def loose_methods(self) -> set[str]:
        """Some servers read a method in any case, and most run a HEAD as a GET."""
        methods = {method.upper() for method in self.methods}
        return methods | {"GET"} if "HEAD" in methods else methods


class Policy:
    def __init__(
        self,
        allow: Iterable[Rule] = (),
        deny: Iterable[Rule] = (),
        ceiling: Sequence[Rule] | None = None,
    ) -> None:
        self._allow = sorted(allow, key=_specificity, reverse=True)
        if ceiling is not None:
            self._allow = ceilings.narrow(self._allow, ceiling)
        self._deny = tuple(deny)
        self._tcp_names = [r for r in self._allow if r.mode == Mode.TCP and _names_a_host(r)]

    def judge_lookup(self, name: str) -> Rule:
        for rule in self._deny:
            if rule.covers_name(name) and not (rule.ports or rule.is_conditional):
                raise _denied(rule)
        for rule in self._allow:
            if rule.covers_name(name):
                return rule
        raise _unmatched(name)

    def denies_address(self, address: IPv4Address, port: int | None) -> Rule | None:
        """With no port: whether it is denied on all of them."""
        for rule in self._deny:
            covers_port = not rule.ports if port is None else rule.covers_port(port)
            if rule.network and address in rule.network and covers_port:
                return rule
        return None

    def allows_plain_tcp(self, name: str) -> bool:
        return any(rule.covers_name(name) for rule in self._tcp_names)

    def exact_tcp_names(self, port: int) -> list[str]:
        exact = (r for r in self._tcp_names if r.covers_port(port) and "*" not in r.pattern)
        return [rule.pattern for rule in exact if not self._denies(rule.pattern, port)]

    def by_address(self, opening: Opening) -> Destination | None:
        """Where the connection may go whatever it says, if anywhere."""
        address, port = opening.address, opening.port
        if self.denies_address(address, port) or self._denies("", port):
            return None
        for name in opening.known_as:
            for rule in _covering(self._tcp_names, name, port):
                if not self._denies(name, port):
                    return Destination(rule, name, port)
        for rule in self._allow:
            if rule.mode == Mode.TCP and rule.covers_port(port):
                is_listed = rule.network and address in rule.network and opening.is_open
                if is_listed or (rule.pattern == ANYWHERE and opening.is_public):
                    return Destination(rule, "", port, address)
        return None

    def tunnel(self, opening: Opening, has_secret: bool) -> Destination | None:
        """Where the connection goes unread. With nothing, each of its requests is to be judged."""
        name, port, direct = opening.name, opening.port, self.by_address(opening)
        if opening.speech == Speech.OTHER:
            return direct
        if opening.speech == Speech.HTTP:
            denies_names = any(rule.pattern and rule.covers_port(port) for rule in self._deny)
            # A tcp:// rule has opted out of redaction, and a rule for an address has not.
            needs_redaction = has_secret and direct is not None and direct.address is not None
            return None if denies_names or needs_redaction else direct
        if _covering(self._deny, name, port):
            return None
        rules = _covering(self._allow, name, port) if name else []
        if rules and not rules[0].is_broad:
            return None if rules[0].mode == Mode.HTTP else Destination(rules[0], name, port)
        if has_secret:
            return None
        unread = (Destination(rule, name, port) for rule in rules if rule.mode != Mode.HTTP)
        return direct or next(unread, None)

    def judge_handshake(self, opening: Opening) -> None:
        """Raises if no request on the connection could be allowed."""
        name, port = opening.name, opening.port
        if rule := self._denies(name, port):
            raise _denied(rule)
        if not (self.by_address(opening) or (name and _covering(self._allow, name, port))):
            raise _unmatched(_spell(name, port)) if name else self.refusal(opening)

    def judge_request(self, opening: Opening, name: str, action: Action) -> Destination:
        """`name` is empty in a request to a bare address."""
        port = opening.port
        for denial in _covering(self._deny, name, port):
            if _may_match(denial, action):
                raise _denied(denial)
        covering = _covering(self._allow, name, port)
        rule = next((rule for rule in covering if surely_matches(rule, action)), None)
        if rule and not rule.is_broad:
            return Destination(rule, name, port)
        # A tcp:// rule leads to its own name alone, so no other name may be sent there.
        direct = self.by_address(opening)
        if direct and (direct.address or direct.name == name):
            return Destination(direct.rule, name, port, direct.address)
        if rule:
            return Destination(rule, name, port, None if name else opening.address)
        if covering:
            raise Refusal(
                403,
                "no rule allows this method and path",
                f"The policy allows only: {'; '.join(map(str, covering[:10]))}. To allow more, add "
                f"the rule: --allow {_spell(name or str(opening.address), port)}",
            )
        raise _unmatched(_spell(name, port)) if name else self.refusal(opening)

    def reads_paths(self, name: str, port: int) -> bool:
        rules = (*_covering(self._allow, name, port), *_covering(self._deny, name, port))
        return any(rule.path for rule in rules)

    def still_reaches(self, opening: Opening, destination: Destination) -> bool:
        """Whether any request could be allowed to go there."""
        name, port = destination.name, destination.port
        is_allowed = _covering(self._allow, name, port) or self.by_address(opening)
        return bool(is_allowed) and not self._denies(name, port)

    def refusal(self, opening: Opening) -> Refusal:
        """Why a connection that names no host cannot go to its address."""
        address, port = opening.address, opening.port
        if rule := self.denies_address(address, port) or self._denies("", port):
            return _denied(rule)
        return _unmatched(f"{address}:{port}") if opening.is_open else closed_address(address)

    def _denies(self, name: str, port: int) -> Rule | None:
        return next((r for r in _covering(self._deny, name, port) if not r.is_conditional), None)


def surely_matches(rule: Rule, action: Action) -> bool:
    return (not rule.methods or rule.methods.issuperset(action.methods)) and (
        not rule.path or bool(action.read_path and action.read_path.is_surely_under(rule.path))
    )


def closed_address(address: IPv4Address) -> Refusal:
    return Refusal(
        403,
        f"{address} is not on the public internet",
        "It takes a rule that names the host, and the operator's listing of its range in both "
        "egress_internal_ranges and the project's internal ranges.",
    )


def denied_address(address: IPv4Address, rule: Rule) -> Refusal:
    return Refusal(403, f"its address, {address}, is denied", _denied(rule).advice, rule.text)


def _may_match(rule: Rule, action: Action) -> bool:
    return (not rule.methods or not rule.methods.isdisjoint(action.loose_methods)) and (
        not rule.path or not action.read_path or action.read_path.may_be_under(rule.path)
    )


def _covering(rules: Iterable[Rule], name: str, port: int) -> list[Rule]:
    return [rule for rule in rules if rule.covers_name(name) and rule.covers_port(port)]


def _names_a_host(rule: Rule) -> bool:
    return rule.pattern not in ("", ANYWHERE)


def _specificity(rule: Rule) -> tuple[bool, int, bool]:
    """Of two rules for the same host, the one that opts out of termination was meant to."""
    return not rule.pattern.startswith("*"), len(rule.pattern), rule.mode != Mode.HTTP


def _spell(host: str, port: int) -> str:
    return host if port in (80, 443) else f"{host}:{port}"


def _denied(rule: Rule) -> Refusal:
    return Refusal(403, "a rule denies it", f"To allow it, drop the rule: --deny {rule}", rule.text)


def _unmatched(target: str) -> Refusal:
    return Refusal(403, "no rule allows it", f"To allow it, add the rule: --allow {target}")
