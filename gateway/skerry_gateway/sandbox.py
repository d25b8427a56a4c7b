"""What the gateway knows of one sandbox, and the work in progress that depends on it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv4Network

from skerry.v1.audit_pb2 import AuditRecord
from skerry_common.rules import Rule
from skerry_gateway import counts, limits
from skerry_gateway.header_rules import HeaderRules
from skerry_gateway.policy import Policy
from skerry_gateway.refusal import Refusal
from skerry_gateway.secrets import Secret, Wallet
from skerry_gateway.share import Share
from skerry_gateway.spool import Attempt, Entry, Outcome, Spool

_MAX_REMEMBERED = 1024


class Sandbox:
    def __init__(self, id: str, spool: Spool) -> None:
        self.id = id
        self.version = 0
        self.policy = Policy()
        self.internal_ranges: tuple[IPv4Network, ...] = ()
        self.header_rules = HeaderRules()
        self.resets_refused = False
        self.wallet = Wallet()
        self.share = Share()
        self.connections = 0
        self.streams = 0
        self._spool = spool
        self._conditions: dict[Callable[[], bool], asyncio.Task[object]] = {}
        # Plain TCP carries no name, so the answers that this sandbox was given stand in for one.
        self._answers: dict[tuple[IPv4Address, str], None] = {}
        # When the records made so far will have been paid for.
        self._records_due = 0.0

    @contextmanager
    def only_while(self, holds: Callable[[], bool]) -> Iterator[None]:
        """Cancels this task if a change of policy or secrets makes the condition false."""
        task = asyncio.current_task()
        assert task is not None
        self._conditions[holds] = task
        try:
            yield
        finally:
            del self._conditions[holds]

    def review(self) -> None:
        for holds, task in self._conditions.items():
            if not holds():
                task.cancel()

    def is_granted(self, address: IPv4Address) -> bool:
        """Whether its project may reach the address, if that is one of the node's internal ones."""
        return any(address in each for each in self.internal_ranges)

    def remember(self, name: str, addresses: Iterable[IPv4Address]) -> None:
        if self.policy.allows_plain_tcp(name):
            for address in addresses:
                self._answers.pop((address, name), None)
                self._answers[address, name] = None
            while len(self._answers) > _MAX_REMEMBERED:
                del self._answers[next(iter(self._answers))]

    def names_of(self, address: IPv4Address) -> tuple[str, ...]:
        """The latest first."""
        return tuple(name for known, name in reversed(self._answers) if known == address)

    async def record_allow(self, attempt: Attempt, rule: Rule, detail: str = "") -> None:
        counts.DECISIONS.add("allow", attempt.protocol)
        await self._record(Entry(AuditRecord.KIND_ALLOW, self.id, attempt, rule.text, "", detail))

    async def record_deny(self, attempt: Attempt, why: Refusal) -> None:
        counts.DECISIONS.add("deny", attempt.protocol)
        await self._record(Entry(AuditRecord.KIND_DENY, self.id, attempt, why.rule, "", why.detail))

    async def record_use(self, attempt: Attempt, secret: Secret, rule: Rule) -> None:
        entry = Entry(AuditRecord.KIND_SECRET_USE, self.id, attempt, rule.text, secret.name, "")
        if await self._record(entry) == Outcome.LOST:
            counts.SECRET_USES.add("unaudited")
            raise Refusal(
                503,
                "the node has no room for audit records, and no secret is used without one",
                "The operator can check the credential service and the node's disk.",
                retry_seconds=5,
            )
        counts.SECRET_USES.add("used")

    async def _record(self, entry: Entry) -> Outcome:
        outcome = self._spool.add(entry)
        if outcome == Outcome.WRITTEN:
            now = time.monotonic()
            self._records_due = max(self._records_due, now) + 1 / limits.RECORDS_PER_SECOND
            delay = self._records_due - now - limits.RECORD_BURST / limits.RECORDS_PER_SECOND
            if delay > 0:
                await asyncio.sleep(delay)
        return outcome
