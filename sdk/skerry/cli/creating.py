"""The options of create and run."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from skerry import Client, Idle, Sandbox, Schedule
from skerry.cli import files, options, templates
from skerry.cli.env_files import read_env_files
from skerry.errors import InvalidArgumentError


def _time(help: str) -> Any:
    return Option(metavar="TIME", help=help)


@dataclass(frozen=True)
class Timing:
    idle_timeout: Annotated[
        str | None, _time("Suspend it when idle, or 0 for never. [default: 6h]")
    ] = None
    pause_after: Annotated[str | None, _time("Pause it when idle.")] = None
    delete_after: Annotated[str | None, _time("Delete it when idle.")] = None
    lifetime: Annotated[str | None, _time("Delete it this long after its create.")] = None
    count_detached: Annotated[
        bool | None, Option("--count-detached/--ignore-detached", help="Is any process activity?")
    ] = None
    wake: Annotated[bool | None, Option("--wake/--no-wake", help="Does a command wake it?")] = None
    checkpoint_every: Annotated[str | None, _time("Take full checkpoints.")] = None
    checkpoints_kept: Annotated[int | None, Option(min=1, help="[default: 3]")] = None
    disk_checkpoint_every: Annotated[str | None, _time("Take disk-only checkpoints.")] = None
    disk_checkpoints_kept: Annotated[int | None, Option(min=1, help="[default: 12]")] = None

    def idle(self, base: Idle) -> Idle:
        changes = {
            "suspend_after": self._seconds("idle_timeout"),
            **{name: self._seconds(name) for name in ("pause_after", "delete_after", "lifetime")},
            "count_detached": self.count_detached,
            "manual_wake": None if self.wake is None else not self.wake,
        }
        return replace(base, **_given(changes))

    def schedule(self, base: Schedule) -> Schedule:
        changes = {
            "full_every": self._seconds("checkpoint_every"),
            "full_kept": self.checkpoints_kept,
            "disk_every": self._seconds("disk_checkpoint_every"),
            "disk_kept": self.disk_checkpoints_kept,
        }
        return replace(base, **_given(changes))

    def _seconds(self, name: str) -> float | None:
        text: str | None = getattr(self, name)
        is_never = text is not None and text.strip().lower() in ("never", "off", "none")
        return 0 if is_never else options.parse_duration(f"--{name.replace('_', '-')}", text)


@dataclass(frozen=True)
class _Contents:
    name: options.Name = None
    template: options.Template = None
    image: Annotated[
        str | None, Option(metavar="REF", help="Start from an OCI image, built once and cached.")
    ] = None
    checkpoint: Annotated[
        str | None,
        Option("--from", metavar="CHECKPOINT", help="Start from this, processes and all."),
    ] = None
    cold: options.Cold = False
    vcpus: options.Vcpus = None
    memory: options.Memory = None
    disk: options.Disk = None
    env: options.Env = None
    env_files: Annotated[
        list[str] | None, Option("--env-file", metavar="FILE", help="Variables, one a line.")
    ] = None
    copies: Annotated[
        list[str] | None, Option("--copy", metavar="SRC:DST", help="Copy a file or folder in.")
    ] = None
    volumes: Annotated[
        list[str] | None, Option("--volume", "-v", metavar="NAME:PATH[:ro]", help="Mount a volume.")
    ] = None
    labels: options.Labels = None
    allow: options.Allow = None
    deny: options.Deny = None
    close: Annotated[
        bool, Option("--close", help="Allow nothing, whatever the project's default.")
    ] = False
    secrets: options.Secrets = None
    restore_if_lost: Annotated[
        bool, Option("--restore-if-lost", help="Restore its last checkpoint if its node is lost.")
    ] = False


@dataclass(frozen=True)
class Creation(Timing, _Contents):
    def create(self, request_id: str | None = None) -> Sandbox:
        if self.image and (self.template or self.checkpoint):
            raise InvalidArgumentError("--image cannot be used with --template or --from")
        if self.close and self.allow:
            raise InvalidArgumentError("--close cannot be used with --allow")
        copy_into, client = files.plan_copies(self.copies or []), Client()
        chosen: dict[str, Any] = {
            "vcpus": options.check_vcpus(self.vcpus),
            "memory_mib": options.parse_size("--memory", self.memory),
            "disk_mib": options.parse_size("--disk", self.disk),
            "env": read_env_files(self.env_files or []) | options.parse_env(self.env),
            "labels": options.parse_pairs("--label", self.labels),
            "idle": self.idle(Idle()),
            "schedule": self.schedule(Schedule()),
        }
        for name in (
            "name",
            "checkpoint",
            "allow",
            "deny",
            "secrets",
            "volumes",
            "restore_if_lost",
        ):
            chosen[name] = getattr(self, name)
        if self.close:
            chosen["allow"] = []
        chosen["template"] = templates.template_for(client, self.template, self.image)
        with ExitStack() as on_failure:
            sandbox = client.create(**chosen, cold_boot=self.cold, request_id=request_id)
            # With a request id, it may be one that an earlier call made, and is in use.
            if request_id is None:
                on_failure.callback(sandbox.delete)
            copy_into(sandbox)
            on_failure.pop_all()
        return sandbox


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
