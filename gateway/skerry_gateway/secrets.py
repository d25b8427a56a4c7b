"""The secrets that a sandbox holds, and which of them a request gets."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from skerry.internal.v1.credential_pb2 import Lease
from skerry_common import headers, rules
from skerry_common.rules import Rule
from skerry_gateway import counts, redaction
from skerry_gateway.policy import Action, surely_matches
from skerry_gateway.refusal import Refusal


@dataclass(frozen=True, slots=True)
class Secret:
    id: str
    version: int
    name: str
    bindings: tuple[Rule, ...]
    is_limited: bool
    # Empty in one that is unbound, whose `header_value` is its bare value.
    header: bytes
    header_value: bytes = field(repr=False)
    # The forms in which an upstream may echo it.
    needles: frozenset[bytes] = field(repr=False)

    @classmethod
    def from_message(cls, message: Lease.Secret) -> Self:
        header, value = (
            headers.fill(message.header, message.value)
            if message.header
            else (b"", message.value.encode())
        )
        return cls(
            id=message.id,
            version=message.version,
            name=message.name,
            bindings=rules.parse(message.hosts, rules.Use.SECRET),
            is_limited=message.is_limited,
            header=header,
            header_value=value,
            needles=redaction.needles(message.value, value),
        )

    @property
    def is_unbound(self) -> bool:
        return not self.header

    def is_bound_to(self, name: str, port: int) -> bool:
        return any(rule.covers_name(name) and rule.covers_port(port) for rule in self.bindings)

    def binding_for(self, name: str, port: int, action: Action) -> Rule | None:
        for rule in self.bindings:
            if rule.covers_name(name) and rule.covers_port(port) and surely_matches(rule, action):
                return rule
        return None


class Wallet:
    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self.held: tuple[Secret, ...] = ()
        # Clear from a change of `names` until the renewal after it has worked or failed.
        self.settled = asyncio.Event()
        self.settled.set()
        # Until the first lease, the hosts that the secrets are for are not known either.
        self._is_known = True
        self._expiry = 0.0
        self._bindings: Mapping[str, tuple[Rule, ...]] = {}

    @property
    def is_live(self) -> bool:
        return now() < self._expiry

    async def until_settled(self) -> None:
        while not self.settled.is_set():
            await self.settled.wait()

    def attach(self, names: Iterable[str], bindings: Mapping[str, tuple[Rule, ...]]) -> None:
        """`bindings` are where the header rules send the secrets that are unbound."""
        earlier, self.names, self._bindings = self.names, tuple(names), bindings
        self._hold(self.held)
        self._is_known = not self.names or (self._is_known and set(self.names) <= set(earlier))
        self.settled.set()
        if self.names:
            self.settled = asyncio.Event()

    def renew(self, secrets: Iterable[Secret], expiry: float) -> None:
        self._hold(secrets)
        self._is_known, self._expiry = True, expiry

    def _hold(self, secrets: Iterable[Secret]) -> None:
        self.held = tuple(
            replace(each, bindings=self._bindings.get(each.name, ())) if each.is_unbound else each
            for each in secrets
            if each.name in self.names
        )

    def forget_values(self) -> None:
        self.held = tuple(
            replace(secret, version=0, header_value=b"", needles=frozenset())
            for secret in self.held
        )

    def concerns(self, name: str, port: int) -> bool:
        return not self._is_known or any(secret.is_bound_to(name, port) for secret in self.held)

    def for_host(self, name: str) -> list[Secret]:
        """What a host was sent on one port, it may echo on any."""
        return [s for s in self.held if any(rule.covers_name(name) for rule in s.bindings)]

    def leased_for(self, name: str) -> list[Secret]:
        """Without a lease, a request there could be given no secret and no redaction."""
        bound = self.for_host(name)
        if not self._is_known or (bound and not self.is_live):
            counts.SECRET_USES.add("unavailable")
            raise Refusal(
                503,
                "the node has no lease on the sandbox's secrets",
                "It cannot reach the credential service; the operator can see `skerry status`.",
                retry_seconds=5,
            )
        return bound

    def still_grants(self, used: Secret, name: str, port: int, action: Action) -> bool:
        """A new value does not end a request that is under way. Losing the secret does."""
        return self.is_live and any(
            secret.id == used.id and secret.binding_for(name, port, action) for secret in self.held
        )


def choose(
    bound: Sequence[Secret],
    name: str,
    port: int,
    action: Action,
    sent: Sequence[tuple[bytes, bytes]],
) -> list[tuple[Secret, Rule]]:
    """One secret for each header: the one whose placeholder the request has, or else the first."""
    chosen: dict[bytes, tuple[Secret, Rule]] = {}
    for secret in bound:
        if not secret.is_unbound and (rule := secret.binding_for(name, port, action)):
            header, placeholder = secret.header.lower(), headers.placeholder(secret.name).encode()
            if header not in chosen or any(
                key.lower() == header and placeholder in value.split() for key, value in sent
            ):
                chosen[header] = secret, rule
    return list(chosen.values())


def now() -> float:
    """This clock runs on while the machine is suspended, as a lease must."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
