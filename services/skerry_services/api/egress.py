"""A project's say in its sandboxes' policies, as they are set. The gateway enforces the ceiling."""

import functools
from collections.abc import Iterable

from skerry.errors import PermissionDeniedError, quoted
from skerry.v1.sandbox_pb2 import Policy
from skerry_common import ceilings, rules
from skerry_services.api.auth import bearer


def fall_back_on_default(policy: Policy) -> None:
    """Gives it the project's default rules in place of its own, if the project has any."""
    if (default := bearer().egress_default) is not None:
        policy.allow[:], policy.deny[:] = default["allow"], default["deny"]


def check_ceiling(allow: Iterable[str], but_for: Iterable[str] = ()) -> None:
    """Refuses a rule of which nothing could ever apply. A wider one is cut down by the gateway.

    The project's own default is let through, as its members can do nothing about that.
    """
    ceiling, default = bearer().egress_ceiling, bearer().egress_default or {}
    if ceiling is not None:
        excused = {*but_for, *default.get("allow", ())}
        check_within([text for text in allow if text not in excused], ceiling["allow"])


def check_within(allow: Iterable[str], ceiling: Iterable[str]) -> None:
    bounds = _parsed(tuple(ceiling))
    for rule in rules.parse(allow, rules.Use.ALLOW):
        if rule.pattern != rules.ANYWHERE and not any(
            ceilings.common_host(rule, bound) for bound in bounds
        ):
            raise PermissionDeniedError(
                f"the rule {quoted(rule.text)} is beyond the project's egress ceiling, which "
                "`skerry project get` shows; ask the operator to raise that",
                "BEYOND_CEILING",
            )


@functools.lru_cache(maxsize=256)
def _parsed(texts: tuple[str, ...]) -> tuple[rules.Rule, ...]:
    return rules.parse(texts, rules.Use.ALLOW)
