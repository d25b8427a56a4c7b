"""The rules of a policy, from what people write to what they match.

    [METHOD,...] [SCHEME://]HOST[:PORT,...][/PATH]

The API, the settings and the credential service check rules with this, and the gateway applies
them. `str(rule)` is the one spelling that is stored, shown and audited.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from ipaddress import IPv4Network

from skerry import limits
from skerry.errors import InvalidArgumentError, quoted
from skerry_common import hostnames
from skerry_common.paths import Path

ANYWHERE = "*"

_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY"))
_IMPLIED_PORTS = {"http": "80", "ws": "80", "https": "443", "wss": "443"}
# Words end at spaces and commas, but for the commas in a list of ports.
_WORD = re.compile(r"(?:[^\s,]|(?<=[0-9]), ?(?=[0-9]+(?:-[0-9]+)?(?:[,/\s]|$)))+")
_TARGET = re.compile(
    r"(?:(?P<scheme>[A-Za-z+]+)://)?"
    r"(?P<host>[0-9.]+/[0-9]+(?=:|$)|[^:/]*)(?::(?P<ports>[^/]*))?(?P<path>/.*)?"
)
_PASSWORD = re.compile(r"[^/\s]*@(?=\S)")


class Use(Enum):
    ALLOW = auto()
    DENY = auto()
    SECRET = auto()


class Mode(Enum):
    """How much of a connection the gateway reads."""

    HTTP = auto()
    TLS = auto()
    TCP = auto()


@dataclass(frozen=True, slots=True)
class Rule:
    text: str
    # A name, a wildcard name or `*`. It is empty in a rule for a network.
    pattern: str = field(compare=False)
    network: IPv4Network | None = field(compare=False)
    # Empty for every port.
    ports: tuple[range, ...] = field(compare=False)
    methods: frozenset[str] = field(compare=False)
    path: Path | None = field(compare=False)
    mode: Mode = field(compare=False)
    # It was written for `*`, though a ceiling may have cut it down since.
    is_broad: bool = field(compare=False)

    def __str__(self) -> str:
        return self.text

    @property
    def is_conditional(self) -> bool:
        return bool(self.methods or self.path)

    def covers_port(self, port: int) -> bool:
        return not self.ports or any(port in ports for ports in self.ports)

    def covers_name(self, name: str) -> bool:
        return bool(self.pattern) and hostnames.matches(self.pattern, name)


def parse(
    texts: Iterable[str], use: Use, profiles: Mapping[str, Sequence[str]] | None = None
) -> tuple[Rule, ...]:
    """Each text may hold several rules. Raises an error that names the first that is wrong."""
    rules: dict[Rule, None] = {}
    for text in texts:
        for rule in _parse_text(text, use, profiles):
            rules[rule] = None
            if len(rules) > limits.MAX_RULES:
                raise InvalidArgumentError(
                    f"there are more than {limits.MAX_RULES} rules in one list", "OUT_OF_LIMITS"
                )
    return tuple(rules)


def _parse_text(
    text: str, use: Use, profiles: Mapping[str, Sequence[str]] | None
) -> Iterator[Rule]:
    if len(text) > limits.MAX_RULES * limits.MAX_RULE_LENGTH:
        raise _malformed(text[: limits.MAX_RULE_LENGTH], "it is too long")
    methods: list[str] = []
    words = _WORD.findall(text.replace("\ufeff", ""))
    if not words:
        raise _malformed(text, "it is empty; name a host")
    for word in words:
        if word.upper() in _METHODS:
            methods.append(word.upper())
            continue
        if word.startswith("@") and not methods:
            yield from parse(_profile(word, profiles), use)
        else:
            try:
                yield _parse_rule(word, frozenset(methods), use)
            except ValueError as error:
                raise _malformed(f"{','.join(methods)} {word}".lstrip(), str(error)) from None
        methods.clear()
    if methods:
        raise _malformed(text, f"{methods[-1]} needs a host after it")


def _profile(word: str, profiles: Mapping[str, Sequence[str]] | None) -> Sequence[str]:
    if profiles is None:
        raise _malformed(word, "a profile cannot be used here; write out its rules")
    if word[1:].lower() not in profiles:
        known = ", ".join(f"@{name}" for name in sorted(profiles))
        advice = f"choose from {known}" if known else "the operator sets them in egress_profiles"
        raise _malformed(word, f"there is no such profile; {advice}")
    return profiles[word[1:].lower()]


def _parse_rule(word: str, methods: frozenset[str], use: Use) -> Rule:
    scheme, host, ports, path = _split(word)
    pattern, network = _parse_host(host)
    is_conditional = bool(methods or path)
    if network and is_conditional:
        raise ValueError("methods and paths need a name, as any site may answer at an address")
    if scheme in ("tls", "tcp") and is_conditional:
        raise ValueError(f"the gateway sees no methods or paths under {scheme}://")

    mode, default_ports = Mode.TCP, ""
    if use == Use.ALLOW:
        ports = ports or _IMPLIED_PORTS.get(scheme, "443" if network and scheme == "tls" else "")
        if pattern and scheme == "tls":
            mode, default_ports = Mode.TLS, "443"
        elif is_conditional or (pattern not in ("", ANYWHERE) and scheme != "tcp"):
            mode, default_ports = Mode.HTTP, "80,443"
        elif pattern not in ("", ANYWHERE) and not ports:
            raise ValueError(f"plain TCP needs a port, as in tcp://{pattern}:22")
    elif use == Use.DENY and host in (ANYWHERE, "0.0.0.0/0") and not (ports or is_conditional):
        raise ValueError("a deny rule wins over every allow, and the rest is denied already")
    elif use == Use.SECRET:
        if pattern in ("", ANYWHERE):
            raise ValueError("a secret must be bound to a name")
        if scheme not in ("", "https", "wss"):
            raise ValueError("a secret is sent only over TLS that the gateway terminates")

    ranges = _parse_ports(ports) if ports else ()
    text = (
        (f"{','.join(sorted(methods))} " if methods else "")
        + (f"{mode.name.lower()}://" if _needs_scheme(use, mode, pattern) else "")
        + (pattern or str(network).removesuffix("/32"))
        # Without its final dot, a host named like a method would be read back as one.
        + ("." if pattern.upper() in _METHODS else "")
        + (f":{','.join(map(_spell_ports, ranges))}" if ranges else "")
        + (path.strict if path else "")
    )
    if len(text) > limits.MAX_RULE_LENGTH:
        raise ValueError(f"it is longer than {limits.MAX_RULE_LENGTH} characters")
    ranges = ranges or (_parse_ports(default_ports) if default_ports else ())
    return Rule(text, pattern, network, ranges, methods, path, mode, pattern == ANYWHERE)


def _needs_scheme(use: Use, mode: Mode, pattern: str) -> bool:
    is_plain_tcp_to_a_name = mode == Mode.TCP and pattern not in ("", ANYWHERE)
    return use == Use.ALLOW and (mode == Mode.TLS or is_plain_tcp_to_a_name)


def _split(word: str) -> tuple[str, str, str, Path | None]:
    if len(word) > limits.MAX_RULE_LENGTH:
        raise ValueError(f"it is longer than {limits.MAX_RULE_LENGTH} characters")
    authority = word.split("://", 1)[-1].partition("/")[0]
    if "@" in authority:
        raise ValueError("it has a user or password; give the host alone")
    if authority.startswith("[") or authority.count(":") > 1:
        raise ValueError("sandboxes have no IPv6")
    if "?" in word or "#" in word:
        raise ValueError("rules do not look at queries or fragments; cut it at the ? or #")
    parts = _TARGET.fullmatch(word)
    assert parts is not None
    scheme = (parts["scheme"] or "").lower()
    if scheme not in ("", "tls", "tcp", *_IMPLIED_PORTS):
        raise ValueError("for a protocol other than HTTP, write tcp://HOST:PORT")
    if parts["ports"] == "":
        raise ValueError("there is no port after the colon")
    return scheme, parts["host"], parts["ports"] or "", _parse_path(parts["path"] or "/")


def _parse_host(host: str) -> tuple[str, IPv4Network | None]:
    if host == ANYWHERE:
        return host, None
    if re.fullmatch(r"[0-9./]+", host):
        try:
            network = IPv4Network(host, strict=False)
        except ValueError:
            raise ValueError("it is not an IPv4 address or range, such as 192.0.2.0/24") from None
        if not host.startswith(f"{network.network_address}/") and "/" in host:
            raise ValueError(f"it has bits set past its prefix; did you mean {network}?")
        return "", network
    wildcard = "*." if host.startswith("*.") else ""
    if name := hostnames.canonical(host.removeprefix(wildcard)):
        return wildcard + name, None
    if "*" in host or host.startswith("."):
        raise ValueError("a wildcard is a whole first label, as in *.example.com")
    raise ValueError("its host is not a name, an address, a range or *")


def _parse_ports(text: str) -> tuple[range, ...]:
    ranges = set()
    for item in text.replace("*", "1-65535").replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", item)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
            raise ValueError("a port is from 1 to 65535, as in :443, :80,443 or :8000-8099")
        ranges.add((int(match[1]), int(match[2] or match[1])))
    return tuple(range(first, last + 1) for first, last in sorted(ranges))


def _spell_ports(ports: range) -> str:
    return str(ports[0]) if len(ports) == 1 else f"{ports[0]}-{ports[-1]}"


def _parse_path(text: str) -> Path | None:
    text = re.sub(r"/\*{1,2}$", "/", text)
    if "*" in text:
        raise ValueError("a path is a prefix of whole segments, with no wildcard inside")
    path = Path.read(text)
    if path.loose is None:
        raise ValueError("its path has dots or escapes that servers read differently")
    return Path.read(path.strict.rstrip("/")) if path.strict.strip("/") else None


def _malformed(text: str, problem: str) -> InvalidArgumentError:
    """What may be a password or a token in a pasted URL is not repeated."""
    shown = re.sub(r"(?<=[?#]).+", "...", text)
    shown = shown if shown.startswith("@") else _PASSWORD.sub("...@", shown[:1000])
    return InvalidArgumentError(f"the rule {quoted(shown)} is wrong: {problem}", "MALFORMED_RULE")
