"""From E2B's network options to a policy and an ingress. Nothing here does any I/O.

In E2B an allow beats a deny, and what neither names is allowed. In a policy it is the other way
round on both counts.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Network, collapse_addresses, ip_network
from typing import Annotated

from pydantic import Field

from skerry.errors import InvalidArgumentError, quoted
from skerry.limits import MAX_RULES
from skerry.ports import MAX_PORT
from skerry.v1 import sandbox_pb2 as pb
from skerry_common import headers, hostnames
from skerry_common.validation import check_size
from skerry_services.e2b.addressing import ENVD_PORT, INTERPRETER_PORT
from skerry_services.e2b.failures import unsupported
from skerry_services.e2b.wire import Model

# In an ingress's annotations.
HOST_MASK = "e2b.host"
HTTPS_PORTS = "e2b.https_ports"

_EVERYWHERE = IPv4Network("0.0.0.0/0")
_REFERENCE = re.compile(r"\$\{e2b\.([^{}]*)\}")
_Texts = Annotated[list[str], Field(max_length=MAX_RULES)]


class Transform(Model):
    headers: dict[str, str] = {}


class Rule(Model):
    transform: Transform = Transform()


class Outbound(Model):
    allow_out: _Texts = []
    deny_out: _Texts = []
    dns_servers: Annotated[list[IPv4Address], Field(max_length=MAX_RULES)] = []
    rules: dict[str, list[Rule]] = {}


class Network(Outbound):
    allow_public_traffic: bool = True
    expose_localhost_ports: bool = True
    mask_request_host: str = ""
    https_ports: list[Annotated[int, Field(ge=1, le=MAX_PORT)]] = []


def to_policy(asked: Outbound, has_internet: bool) -> pb.Policy:
    allowed, names = _read_allows(asked.allow_out)
    denied = _read_denies(asked.deny_out) if has_internet else [_EVERYWHERE]
    header_rules = [
        pb.HeaderRule(host=_pattern(host), name=name, value=_REFERENCE.sub(_to_secret, value))
        for host, rules in asked.rules.items()
        for rule in rules
        for name, value in rule.transform.headers.items()
    ]
    check_size("rules", len(header_rules), MAX_RULES, "headers")
    policy = pb.Policy(headers=header_rules, reset_refused=True)
    if _EVERYWHERE in allowed:
        denied = []
    if denied != [_EVERYWHERE]:
        if names and _EVERYWHERE not in allowed:
            raise InvalidArgumentError(
                "a domain in allowOut means nothing while the rest is allowed too; add ALL_TRAFFIC "
                "(0.0.0.0/0) to denyOut"
            )
        policy.allow.append("*")
        policy.deny.extend(map(str, _without(denied, allowed)))
    elif names:
        allowed += map(IPv4Network, asked.dns_servers)
        for name in names:
            # TLS is left unread, as E2B leaves it, unless there is a header to set in it.
            is_read = any(_overlap(name, rule.host) for rule in header_rules)
            policy.allow.extend([name] if is_read else [f"tls://{name}", f"{name}:80"])
    policy.allow.extend(str(each) for each in allowed if each != _EVERYWHERE)
    return policy


def secrets_of(policy: pb.Policy) -> set[str]:
    return {name for rule in policy.headers for name in headers.secrets_in(rule.value)}


def to_ingress(asked: Network) -> pb.Ingress:
    if ENVD_PORT in asked.https_ports:
        raise InvalidArgumentError(f"httpsPorts cannot hold {ENVD_PORT}, which is envd's")
    mask = asked.mask_request_host
    if mask and not re.fullmatch(r"[\w.:\[\]-]{1,300}", mask.replace("${PORT}", "1"), re.ASCII):
        raise InvalidArgumentError(
            f"maskRequestHost cannot be {quoted(mask)}; give a host, as in localhost:${{PORT}}"
        )
    notes = {HOST_MASK: mask, HTTPS_PORTS: ",".join(map(str, asked.https_ports))}
    return pb.Ingress(
        public=asked.allow_public_traffic,
        private_ports=[INTERPRETER_PORT],
        private_loopback=not asked.expose_localhost_ports,
        annotations={name: text for name, text in notes.items() if text},
    )


def _as_network(text: str) -> IPv4Network | IPv6Network | None:
    with suppress(ValueError):
        return ip_network(text.strip(), strict=False)
    return None


def _read_allows(texts: Iterable[str]) -> tuple[list[IPv4Network], list[str]]:
    networks, names = [], []
    for text in texts:
        network = _EVERYWHERE if text.strip() == "*" else _as_network(text)
        if isinstance(network, IPv6Network):
            raise unsupported(f"IPv6, as in {quoted(text)} in allowOut")
        if network:
            networks.append(network)
        else:
            names.append(_pattern(text))
    return list(collapse_addresses(networks)), names


def _read_denies(texts: Iterable[str]) -> list[IPv4Network]:
    """Sandboxes have no IPv6, so a deny of that is met already."""
    networks = []
    for text in texts:
        if not (network := _as_network(text)):
            raise InvalidArgumentError(f"denyOut takes addresses and ranges, not {quoted(text)}")
        if isinstance(network, IPv4Network):
            networks.append(network)
    return list(collapse_addresses(networks))


def _without(denied: list[IPv4Network], allowed: list[IPv4Network]) -> list[IPv4Network]:
    for hole in allowed:
        denied = [
            part
            for each in denied
            if not each.subnet_of(hole)
            for part in (each.address_exclude(hole) if hole.subnet_of(each) else [each])
        ]
        check_size("denyOut without allowOut", len(denied), MAX_RULES, "ranges")
    return sorted(denied)


def _pattern(text: str) -> str:
    """It can then be nothing but a name, whatever else a policy's rules can say."""
    wildcard = "*." if text.strip().startswith("*.") else ""
    if not (name := hostnames.canonical(text.strip().removeprefix(wildcard))):
        raise InvalidArgumentError(f"{quoted(text)} is not an address, a domain or *.DOMAIN")
    return wildcard + name


def _overlap(one: str, other: str) -> bool:
    return hostnames.matches(one, other) or hostnames.matches(other, one)


def _to_secret(match: re.Match[str]) -> str:
    if not match[1].startswith("secrets."):
        raise unsupported(f"{quoted(match[0])} in a header", "use ${e2b.secrets.NAME}")
    return f"${{{match[1]}}}"
