"""From what a caller sent to values that are complete and within limits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from skerry import limits
from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.v1 import sandbox_pb2
from skerry_common import ids, rules
from skerry_common.validation import (
    NAME,
    NAME_RULE,
    check_env,
    check_name,
    check_range,
    check_size,
    check_text,
)
from skerry_services.api import timing
from skerry_services.api.auth import caller
from skerry_store import checkpoints, sandboxes
from skerry_store.checkpoints import Checkpoint
from skerry_store.database import Database
from skerry_store.sandboxes import ID_PREFIX, Heads, Sandbox, Spec
from skerry_store.timers import Timers
from skerry_store.volumes import as_clones

Profiles = Mapping[str, Sequence[str]]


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
        checkpoint=None,
        user=sandbox.user,
        cwd=sandbox.cwd,
        template_version=None,
        timers=Timers(**timing.to_timers(sandbox.idle), **timing.to_timers(sandbox.schedule)),
    )
    if spec.name:
        check_name(spec.name, ID_PREFIX)
    check_text("template", spec.template, 255)
    check_text("user", spec.user, limits.MAX_USER_LENGTH)
    check_text("cwd", spec.cwd, limits.MAX_PATH_LENGTH)
    check_sizes(spec.vcpus, spec.memory_mib, spec.disk_mib)
    check_env(spec.env)
    check_labels(spec.labels)
    return spec


def check_sizes(vcpus: int, memory_mib: int, disk_mib: int) -> None:
    """0 is a size that was left out."""
    for field, size, lowest, highest in (
        ("vcpus", vcpus, 1, limits.MAX_VCPUS),
        ("memory_mib", memory_mib, limits.MIN_MEMORY_MIB, limits.MAX_MEMORY_MIB),
        ("disk_mib", disk_mib, limits.MIN_DISK_MIB, limits.MAX_DISK_MIB),
    ):
        check_range(field, size or lowest, lowest, highest)


async def from_checkpoint(
    database: Database, request: sandbox_pb2.CreateSandboxRequest, spec: Spec
) -> tuple[Spec, Heads]:
    """The checkpoint supplies what the request leaves out."""
    asked = request.sandbox
    if asked.template:
        raise InvalidArgumentError("template and checkpoint cannot be used together")
    checkpoint = await find_checkpoint(database, asked.checkpoint)
    origin = (await sandboxes.get(database, checkpoint.sandbox_id)).spec
    spec = replace(
        spec,
        checkpoint=checkpoint.id,
        template=origin.template,
        template_version=origin.template_version,
        user=spec.user or origin.user,
        cwd=spec.cwd or origin.cwd,
        volumes=as_clones(origin.volumes),
        vcpus=asked.vcpus or checkpoint.vcpus,
        memory_mib=asked.memory_mib or checkpoint.memory_mib,
        disk_mib=asked.disk_mib or checkpoint.disk_mib,
        env=origin.env | spec.env,
    )
    check_env(spec.env)
    check_range("disk_mib", spec.disk_mib, checkpoint.disk_mib, limits.MAX_DISK_MIB)
    is_cold = request.cold_boot or checkpoint.disk_only
    if not is_cold and (spec.vcpus, spec.memory_mib) != (checkpoint.vcpus, checkpoint.memory_mib):
        raise InvalidArgumentError(
            f"the checkpoint's memory is for vcpus={checkpoint.vcpus} and memory_mib="
            f"{checkpoint.memory_mib}; for other sizes, ask for a cold boot"
        )
    return spec, Heads(None if is_cold else checkpoint.snapshot_id, checkpoint.snapshot_id)


async def find_checkpoint(
    database: Database, id_or_name: str, sandbox_id: str | None = None
) -> Checkpoint:
    found = []
    if NAME.fullmatch(id_or_name):
        found = await checkpoints.find(database, caller().project_id, id_or_name, sandbox_id)
    if len(found) > 1:
        raise InvalidArgumentError(
            f"several sandboxes have a checkpoint named {quoted(id_or_name)}; give its id",
            "AMBIGUOUS_NAME",
        )
    if not found:
        raise NotFoundError(
            f"{f'sandbox {sandbox_id} has' if sandbox_id else 'there is'} no checkpoint "
            f"{quoted(id_or_name)}; `skerry checkpoint ls` lists the ones that exist",
            "CHECKPOINT_NOT_FOUND",
        )
    return found[0]


async def sandbox_id(database: Database, id_or_name: str) -> str:
    """An id is taken as it is, for what outlasts its sandbox."""
    is_id = not id_or_name or ids.has_form(ID_PREFIX, id_or_name)
    return id_or_name if is_id else (await find_sandbox(database, id_or_name)).id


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
    if not NAME.fullmatch(text.strip()):
        raise InvalidArgumentError(f"a secret's name must be {NAME_RULE}")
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
    if not NAME.fullmatch(id_or_name):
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
