"""A policy's header rules: which of them a request gets, and with which secrets."""

from collections.abc import Iterable, Sequence

from skerry.v1.sandbox_pb2 import HeaderRule
from skerry_common import headers, rules
from skerry_common.rules import Rule
from skerry_gateway.http.messages import Headers
from skerry_gateway.refusal import Refusal
from skerry_gateway.secrets import Secret


class HeaderRules:
    def __init__(self, listed: Iterable[HeaderRule] = ()) -> None:
        # The most specific host first.
        self._by_host: dict[Rule, list[HeaderRule]] = {}
        # By a secret's name: the hosts that it is sent to.
        self.bindings: dict[str, tuple[Rule, ...]] = {}
        for rule in sorted(listed, key=lambda each: (each.host.startswith("*"), -len(each.host))):
            (host,) = rules.parse([rule.host], rules.Use.SECRET)
            self._by_host.setdefault(host, []).append(rule)
            for name in headers.secrets_in(rule.value):
                self.bindings[name] = (*self.bindings.get(name, ()), host)

    def host_for(self, name: str) -> Rule | None:
        return next((host for host in self._by_host if host.covers_name(name)), None)

    def fill(self, host: Rule, held: Sequence[Secret]) -> tuple[Headers, list[Secret]]:
        """Returns the headers, and the secrets that are in them."""
        unbound = {secret.name: secret for secret in held if secret.is_unbound}
        filled, used = [], {}
        for rule in self._by_host[host]:
            for name in headers.secrets_in(rule.value):
                if name not in unbound:
                    raise Refusal(
                        403,
                        f"its header rule needs the unbound secret {name}, which the sandbox lacks",
                        "Set and attach that secret, or drop the rule.",
                    )
                used[name] = unbound[name].header_value.decode()
            filled.append((rule.name.encode(), headers.fill_rule(rule.value, used)))
        return filled, [unbound[name] for name in used]
