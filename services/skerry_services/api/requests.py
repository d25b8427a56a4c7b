"""From what a caller sent to values that are complete and within limits."""

import re
from collections.abc import Iterable, Mapping, Sequence

from skerry import limits
from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.v1 import sandbox_pb2
from skerry_common import ids, rules
from skerry_common.validation import check_env, check_range, check_size, check_text
from skerry_services.api.auth import caller
from skerry_store import sandboxes
from skerry_store.database import Database
from skerry_store.sandboxes import ID_PREFIX, Sandbox, Spec

Profiles = Mapping[str, Sequence[str]]

_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{limits.MAX_NAME_LENGTH - 1}}}")
_NAME_RULE = (
    f"up to {limits.MAX_NAME_LENGTH} letters, digits, '.', '_' and '-', beginning with a letter or "
    "digit"
)


def to_spec(sandbox: sandbox_pb2.Sandbox, profiles: Profiles) -> Spec:
    allow, deny = to_rules(sandbox.policy, profiles)
    spec = Spec(
        name=sandbox.name or None,
        template=sandbox.template or limits.DEFAULT_TEMPLATE,
        vcpus=sandbox.vcpus or limits.DEFAULT_VCPUS,
        memory_mib=sandbox.memory_mib or limits.DEFAULT_MEMORY_MIB,
        disk_mib=sandbox.disk_mib or limits.DEFAULT_DISK_MIB,
        env=dict(sandbox.env),
        labels=dict(sandbox.labels),
        allow=allow,
        deny=deny,
        secrets=to_secret_names(sandbox.secrets),
    )
    if spec.name:
        _check_name(spec.name)
    check_text("template", spec.template, 255)
    check_range("vcpus", spec.vcpus, 1, limits.MAX_VCPUS)
    check_range("memory_mib", spec.memory_mib, limits.MIN_MEMORY_MIB, limits.MAX_MEMORY_MIB)
    check_range("disk_mib", spec.disk_mib, limits.MIN_DISK_MIB, limits.MAX_DISK_MIB)
    check_env(spec.env)
    check_labels(spec.labels)
    return spec


def to_rules(policy: sandbox_pb2.Policy, profiles: Profiles) -> tuple[list[str], list[str]]:
    return (
        [rule.text for rule in rules.parse(policy.allow, rules.Use.ALLOW, profiles)],
        [rule.text for rule in rules.parse(policy.deny, rules.Use.DENY, profiles)],
    )


def to_secret_names(texts: Iterable[str]) -> list[str]:
    """Each text may be a list, with commas."""
    parts = dict.fromkeys(part for text in texts for part in text.strip(", ").split(","))
    check_size("secrets", len(parts), limits.MAX_ATTACHED_SECRETS, "names")
    return list(dict.fromkeys(map(secret_name, parts)))


def secret_name(text: str) -> str:
    """The error does not repeat it, as a value may have been put in its place."""
    if not _NAME.fullmatch(text.strip()):
        raise InvalidArgumentError(f"a secret's name must be {_NAME_RULE}")
    return text.strip().lower()


def check_labels(labels: Mapping[str, str]) -> None:
    check_size("labels", len(labels), limits.MAX_LABELS, "entries")
    for key, value in labels.items():
        if not key:
            raise InvalidArgumentError("a label has an empty key; give it one")
        check_text(f"the label key {quoted(key)}", key, limits.MAX_LABEL_KEY_LENGTH)
        check_text(f"the value of label {quoted(key)}", value, limits.MAX_LABEL_VALUE_LENGTH)


def reference(id_or_name: str) -> str:
    if not id_or_name:
        raise InvalidArgumentError("sandbox is empty; give a sandbox's id or name")
    if not _NAME.fullmatch(id_or_name):
        raise no_such_sandbox(id_or_name)
    return id_or_name


async def find_sandbox(database: Database, id_or_name: str) -> Sandbox:
    sandbox = await sandboxes.find(database, caller(), reference(id_or_name))
    if sandbox is None:
        raise no_such_sandbox(id_or_name)
    return sandbox


def no_such_sandbox(id_or_name: str) -> NotFoundError:
    return NotFoundError(
        f"sandbox {quoted(id_or_name)} does not exist; `skerry ls` lists the ones that do",
        "SANDBOX_NOT_FOUND",
    )


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidArgumentError(f"name cannot be {quoted(name)}; use {_NAME_RULE}")
    if ids.has_form(ID_PREFIX, name):
        raise InvalidArgumentError(f"name cannot be {quoted(name)}, which reads as an id")
