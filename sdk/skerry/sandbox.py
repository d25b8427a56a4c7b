"""A sandbox, and running commands in it."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from skerry import limits, timers
from skerry._messages import as_list, build, enum_name
from skerry._transport import Transport
from skerry.checkpoints import Checkpoint, reference
from skerry.errors import InvalidArgumentError, NotFoundError, SkerryError, quoted
from skerry.files import AsyncFiles
from skerry.ports import AsyncPorts
from skerry.process import AsyncProcess, Stdin
from skerry.processes import AsyncProcesses, run_request
from skerry.results import Result
from skerry.timers import Idle, Schedule
from skerry.v1 import checkpoint_pb2, sandbox_pb2
from skerry.volumes import Mount


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox as the API last described it. `state` is in lower case, such as `running`."""

    id: str
    name: str
    state: str
    failure: str
    template: str
    template_version: str
    user: str
    cwd: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    env: dict[str, str]
    labels: dict[str, str]
    allow: list[str]
    deny: list[str]
    secrets: list[str]
    volumes: list[Mount]
    idle: Idle
    schedule: Schedule
    restore_if_lost: bool
    checkpoint: str
    parent: str
    node: str
    vmm: str
    create_time: datetime

    @classmethod
    def from_message(cls, message: sandbox_pb2.Sandbox) -> Self:
        return cls(
            id=message.id,
            name=message.name,
            state=enum_name(sandbox_pb2.Sandbox.State, message.state),
            failure=message.failure,
            template=message.template,
            template_version=message.template_version,
            user=message.user,
            cwd=message.cwd,
            vcpus=message.vcpus,
            memory_mib=message.memory_mib,
            disk_mib=message.disk_mib,
            env=dict(sorted(message.env.items())),
            labels=dict(sorted(message.labels.items())),
            allow=list(message.policy.allow),
            deny=list(message.policy.deny),
            secrets=list(message.secrets),
            volumes=[Mount(m.volume, m.path, m.read_only, m.is_clone) for m in message.volumes],
            idle=timers.from_message(Idle, message.idle),
            schedule=timers.from_message(Schedule, message.schedule),
            restore_if_lost=message.restore_if_lost,
            checkpoint=message.checkpoint,
            parent=message.parent,
            node=message.node,
            vmm=message.vmm,
            create_time=message.create_time.ToDatetime(UTC),
        )


class AsyncSandbox:
    def __init__(self, transport: Transport, message: sandbox_pb2.Sandbox) -> None:
        self.id = message.id
        self.info = SandboxInfo.from_message(message)
        self.processes = AsyncProcesses(transport, self.id)
        self.files = AsyncFiles(transport, self.id)
        self.ports = AsyncPorts(transport, self.id)
        self._transport = transport

    def __repr__(self) -> str:
        return f"<sandbox {self.id}>"

    async def run(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stdin: Stdin | None = None,
        terminal: tuple[int, int] | None = None,
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
    ) -> Result:
        """Runs a shell line (a string) or a program and its arguments (a list), to its end.

        A failing command is a result and not an exception, and so is one that passes its
        `timeout`, in seconds. A stream with a callback goes there as it comes, and not into the
        result. If this call is interrupted, the command is killed.
        """
        data = stdin.encode() if isinstance(stdin, str) else stdin or b""
        is_short = isinstance(data, bytes) and len(data) <= limits.MAX_STDIN_CHUNK_BYTES
        request = run_request(self.id, command, env, cwd, user, timeout, terminal)
        if is_short and isinstance(data, bytes):
            request.stdin = data
        request.keep_stdin_open = not is_short
        process = await AsyncProcess.start(self._transport, request)
        try:
            return await process.communicate(
                None if is_short else data, on_stdout=on_stdout, on_stderr=on_stderr
            )
        except BaseException as error:
            # A signal would wake a sandbox that was just suspended, to kill what that had saved.
            if getattr(error, "reason", "") != "SANDBOX_NOT_RUNNING":
                with suppress(SkerryError):
                    await process.kill()
            raise

    async def start(
        self,
        command: str | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stdin: bool = True,
        terminal: tuple[int, int] | None = None,
        name: str | None = None,
        detached: bool = False,
    ) -> AsyncProcess:
        """Starts a command as `run` does, and returns at once, with its input open unless told.

        The command is held back while its output is not being read, unless it is `detached`.
        `terminal` gives it one of so many columns and rows. A `name` works wherever its id does.
        """
        request = run_request(self.id, command, env, cwd, user, timeout, terminal, name, detached)
        request.keep_stdin_open = stdin
        return await AsyncProcess.start(self._transport, request)

    async def pause(self) -> SandboxInfo:
        """Stops its CPUs. Its memory stays on its node, and nothing durable is promised."""
        return await self._change("PauseSandbox")

    async def suspend(self) -> SandboxInfo:
        """Makes its memory and disk durable in the object store, and releases its VM."""
        return await self._change("SuspendSandbox")

    async def resume(self) -> SandboxInfo:
        """Lets it run on, with its processes intact. By default, any command does this first."""
        return await self._change("ResumeSandbox")

    async def reboot(
        self,
        *,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
    ) -> SandboxInfo:
        """Boots it from its disk, in any state and with any new sizes. Its processes are lost."""
        return await self._change(
            "RebootSandbox", vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib
        )

    async def checkpoint(self, name: str | None = None, *, disk_only: bool = False) -> Checkpoint:
        """Saves its memory and disk from one instant, and returns when that is durable."""
        request = checkpoint_pb2.CreateCheckpointRequest(
            checkpoint=build(
                checkpoint_pb2.Checkpoint, sandbox=self.id, name=name, disk_only=disk_only
            ),
            request_id=str(uuid.uuid4()),
        )
        return Checkpoint.from_message(
            await self._transport.call_repeating("CreateCheckpoint", request)
        )

    async def rollback(
        self, checkpoint: Checkpoint | str, *, cold_boot: bool = False, rewind_volumes: bool = False
    ) -> SandboxInfo:
        """Returns it to one of its checkpoints. Its policy and secrets stay as they are now.

        If it writes a volume, that goes back too, and so it is refused without `rewind_volumes`.
        """
        return await self._change(
            "RollbackSandbox",
            checkpoint=reference(checkpoint),
            cold_boot=cold_boot,
            rewind_volumes=rewind_volumes,
        )

    async def fork(
        self,
        count: int = 1,
        *,
        checkpoint: Checkpoint | str | None = None,
        pass_secrets: bool = False,
    ) -> list["AsyncSandbox"]:
        """Returns running copies of it, as it is now or at one of its checkpoints.

        Random generators inside running programs are copied with them. Its own secrets pass on only
        with `pass_secrets`.
        """
        if count == 0:
            raise InvalidArgumentError("count cannot be 0; give 1 or more")
        answer = await self._ask(
            "ForkSandbox", count=count, checkpoint=reference(checkpoint), pass_secrets=pass_secrets
        )
        return [AsyncSandbox(self._transport, child) for child in answer.sandboxes]

    async def set_idle(self, idle: Idle) -> SandboxInfo:
        """Replaces its idle policy."""
        return await self._update("idle", timers.to_fields(idle))

    async def set_schedule(self, schedule: Schedule) -> SandboxInfo:
        """Replaces its schedule of checkpoints."""
        return await self._update("schedule", timers.to_fields(schedule))

    async def set_policy(
        self, allow: str | Iterable[str] = (), deny: str | Iterable[str] = ()
    ) -> SandboxInfo:
        """Replaces the whole policy, and closes the connections that the new one does not allow."""
        policy = build(sandbox_pb2.Policy, allow=as_list(allow), deny=as_list(deny))
        return await self._update("policy", policy)

    async def set_secrets(self, names: str | Iterable[str]) -> SandboxInfo:
        """Replaces the list of attached secrets. The sandbox's own secrets are always attached."""
        return await self._update("secrets", as_list(names))

    async def attach_secrets(self, names: str | Iterable[str]) -> SandboxInfo:
        """Adds to the attached secrets, whatever others do to the list meanwhile."""
        added = as_list(names)
        return await self._edit_secrets(lambda attached: [*attached, *added])

    async def detach_secrets(self, names: str | Iterable[str]) -> SandboxInfo:
        """Takes secrets away. When it returns, the requests that were using them have ended."""
        leaving = {name.strip().lower() for text in as_list(names) for name in text.split(",")}

        def without_them(attached: Sequence[str]) -> list[str]:
            if absent := sorted(leaving.difference(attached)):
                raise NotFoundError(
                    f"sandbox {self.id} has not attached {quoted(absent[0])}; `skerry get` lists "
                    "what it has",
                    "SECRET_NOT_FOUND",
                )
            return [name for name in attached if name not in leaving]

        return await self._edit_secrets(without_them)

    async def refresh(self) -> SandboxInfo:
        """Fetches `info` again."""
        request = sandbox_pb2.GetSandboxRequest(sandbox=self.id)
        message = await self._transport.call_repeating("GetSandbox", request)
        self.info = SandboxInfo.from_message(message)
        return self.info

    async def delete(self) -> None:
        """Ends the sandbox and destroys its disk. Deleting it again is not an error."""
        request = sandbox_pb2.DeleteSandboxRequest(sandbox=self.id, allow_missing=True)
        await self._transport.call_repeating("DeleteSandbox", request)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete()

    async def _ask(self, method: str, **fields: object) -> Any:
        kind = getattr(sandbox_pb2, f"{method}Request")
        request = build(kind, sandbox=self.id, request_id=str(uuid.uuid4()), **fields)
        return await self._transport.call_repeating(method, request)

    async def _change(self, method: str, **fields: object) -> SandboxInfo:
        self.info = SandboxInfo.from_message(await self._ask(method, **fields))
        return self.info

    async def _edit_secrets(self, edit: Callable[[Sequence[str]], list[str]]) -> SandboxInfo:
        async def attempt() -> SandboxInfo:
            request = sandbox_pb2.GetSandboxRequest(sandbox=self.id)
            now = await self._transport.call_repeating("GetSandbox", request)
            return await self._update("secrets", edit(now.secrets), now.etag)

        return await self._transport.repeating(
            attempt, lambda error: getattr(error, "reason", "") == "ETAG_MISMATCH"
        )

    async def _update(self, field: str, value: object, etag: str = "") -> SandboxInfo:
        request = build(
            sandbox_pb2.UpdateSandboxRequest,
            sandbox=build(sandbox_pb2.Sandbox, id=self.id, etag=etag, **{field: value}),
            update_mask={"paths": [field]},
            request_id=str(uuid.uuid4()),
        )
        message = await self._transport.call_repeating("UpdateSandbox", request)
        self.info = SandboxInfo.from_message(message)
        return self.info
