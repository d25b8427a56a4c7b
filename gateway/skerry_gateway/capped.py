"""A policy under its project's ceiling."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from skerry_common.rules import Rule
from skerry_gateway.policy import Action, Destination, Opening, Policy
from skerry_gateway.refusal import Refusal

T = TypeVar("T")


class Capped(Policy):
    """Where it is the ceiling that refuses, it says so in place of advice on adding a rule."""

    def __init__(
        self,
        allow: Sequence[Rule],
        deny: Sequence[Rule],
        ceiling_allow: Sequence[Rule],
        ceiling_deny: Sequence[Rule],
    ) -> None:
        self._own = Policy(allow, deny)
        super().__init__(allow, [*deny, *ceiling_deny], ceiling_allow)

    def judge_lookup(self, name: str) -> Rule:
        return self._judge(lambda policy: Policy.judge_lookup(policy, name))

    def judge_handshake(self, opening: Opening) -> None:
        self._judge(lambda policy: Policy.judge_handshake(policy, opening))

    def judge_request(self, opening: Opening, name: str, action: Action) -> Destination:
        return self._judge(lambda policy: Policy.judge_request(policy, opening, name, action))

    def refusal(self, opening: Opening) -> Refusal:
        return _beyond() if self._own.by_address(opening) else self._own.refusal(opening)

    def _judge(self, judge: Callable[[Policy], T]) -> T:
        try:
            return judge(self)
        except Refusal:
            judge(self._own)
            raise _beyond() from None


def _beyond() -> Refusal:
    return Refusal(
        403,
        "it is beyond the project's egress ceiling",
        "`skerry project get` shows that, and the operator can raise it.",
    )
