"""The options of create and run."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from skerry import Client, Idle, Sandbox, Schedule
from skerry.cli import options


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
    checkpoint: Annotated[
        str | None,
        Option("--from", metavar="CHECKPOINT", help="Start from this, processes and all."),
    ] = None
    cold: options.Cold = False
    vcpus: options.Vcpus = None
    memory: options.Memory = None
    disk: options.Disk = None
    env: options.Env = None
    labels: options.Labels = None
    allow: options.Allow = None
    deny: options.Deny = None
    secrets: options.Secrets = None


@dataclass(frozen=True)
class Creation(Timing, _Contents):
    def create(self, request_id: str | None = None) -> Sandbox:
        chosen: dict[str, Any] = {
            "vcpus": options.check_vcpus(self.vcpus),
            "memory_mib": options.parse_size("--memory", self.memory),
            "disk_mib": options.parse_size("--disk", self.disk),
            "env": options.parse_env(self.env),
            "labels": options.parse_pairs("--label", self.labels),
            "idle": self.idle(Idle()),
            "schedule": self.schedule(Schedule()),
        }
        for name in ("name", "template", "checkpoint", "allow", "deny", "secrets"):
            chosen[name] = getattr(self, name)
        return Client().create(**chosen, cold_boot=self.cold, request_id=request_id)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
