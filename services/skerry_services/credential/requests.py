"""From what a caller sent to a secret that can be stored. No error here repeats a value."""

import re

from skerry import limits
from skerry.errors import InvalidArgumentError, quoted
from skerry.v1 import secret_pb2
from skerry_common import certificates, headers, rules
from skerry_common.validation import check_range, check_size
from skerry_store.secrets import Binding


def to_public_key(pem: str) -> certificates.PublicKey:
    try:
        return certificates.read_public_pem(pem)
    except ValueError:
        raise InvalidArgumentError("public_key is not an elliptic-curve key in PEM") from None


def to_value(text: str) -> str:
    # What a file or `echo` puts around a value is never part of it.
    value = text.strip().removeprefix("\ufeff").strip()
    check_size("value", len(value.encode()), limits.MAX_SECRET_BYTES)
    if len(value.encode()) < limits.MIN_SECRET_BYTES:
        raise InvalidArgumentError(
            f"value is {'too short' if value else 'empty'}; give at least "
            f"{limits.MIN_SECRET_BYTES} bytes",
            "OUT_OF_LIMITS",
        )
    if not value.isprintable():
        raise InvalidArgumentError(
            "value has a line break or an invisible character inside it, which a header cannot "
            "carry; give it as one line"
        )
    return value


def to_binding(secret: secret_pb2.Secret) -> Binding | None:
    """Nothing, if only the value is to change."""
    if secret.unbound and (secret.hosts or secret.header):
        raise InvalidArgumentError("an unbound secret has no hosts or header; leave them out")
    if not (secret.hosts or secret.unbound):
        if (
            secret.header
            or secret.env
            or secret.labels
            or secret.HasField("rate")
            or secret.HasField("sandbox_rate")
        ):
            raise InvalidArgumentError(
                "hosts is empty; give all of a secret's settings, or none to change only its value"
            )
        return None
    if secret.env and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,254}", secret.env):
        # NAME=VALUE is an easy slip here, so nothing after the name is shown.
        name = re.sub(r"=.*", "=...", secret.env, flags=re.DOTALL)
        raise InvalidArgumentError(f"env cannot be {quoted(name)}; give a variable's name alone")
    return Binding(
        [rule.text for rule in rules.parse(secret.hosts, rules.Use.SECRET)],
        "" if secret.unbound else headers.check_template(secret.header or headers.DEFAULT_TEMPLATE),
        secret.env,
        *_to_rate(secret, "rate"),
        *_to_rate(secret, "sandbox_rate"),
    )


def _to_rate(secret: secret_pb2.Secret, field: str) -> tuple[int, int]:
    if not secret.HasField(field):  # type: ignore[arg-type]
        return 0, 0
    rate: secret_pb2.Rate = getattr(secret, field)
    check_range(f"{field}.requests", rate.requests, 1, 10**9)
    check_range(f"{field}.period in seconds", rate.period.seconds, 1, limits.MAX_RATE_SECONDS)
    if rate.period.nanos:
        raise InvalidArgumentError(f"{field}.period must be whole seconds")
    return rate.requests, rate.period.seconds
