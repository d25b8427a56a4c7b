"""A sandbox, and running commands in it."""

import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from skerry import limits
from skerry._messages import as_list, build, enum_name
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError, NotFoundError, SkerryError, quoted
from skerry.process import AsyncProcess, Result, Stdin
from skerry.v1 import process_pb2, sandbox_pb2

_SIGKILL = 9


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox as the API last described it. `state` is in lower case, such as `running`."""

    id: str
    name: str
    state: str
    failure: str
    template: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    env: dict[str, str]
    labels: dict[str, str]
    allow: list[str]
    deny: list[str]
    secrets: list[str]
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
            vcpus=message.vcpus,
            memory_mib=message.memory_mib,
            disk_mib=message.disk_mib,
            env=dict(sorted(message.env.items())),
            labels=dict(sorted(message.labels.items())),
            allow=list(message.policy.allow),
            deny=list(message.policy.deny),
            secrets=list(message.secrets),
            node=message.node,
            vmm=message.vmm,
            create_time=message.create_time.ToDatetime(UTC),
        )


class AsyncSandbox:
    def __init__(self, transport: Transport, message: sandbox_pb2.Sandbox) -> None:
        self.id = message.id
        self.info = SandboxInfo.from_message(message)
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
        request = self._request(command, env, cwd, user, timeout)
        if is_short and isinstance(data, bytes):
            request.stdin = data
        request.keep_stdin_open = not is_short
        process = await AsyncProcess.start(self._transport, request)
        try:
            return await process.communicate(
                None if is_short else data, on_stdout=on_stdout, on_stderr=on_stderr
            )
        except BaseException:
            with suppress(SkerryError):
                await process.signal(_SIGKILL)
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
    ) -> AsyncProcess:
        """Starts a command as `run` does, and returns at once, with its input open unless told.

        The command is held back while its output is not being read.
        """
        request = self._request(command, env, cwd, user, timeout)
        request.keep_stdin_open = stdin
        return await AsyncProcess.start(self._transport, request)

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

    def _request(
        self,
        command: str | Sequence[str],
        env: Mapping[str, str] | None,
        cwd: str | None,
        user: str | None,
        timeout: float | None,
    ) -> process_pb2.RunProcessRequest:
        if timeout is not None and not 0 < timeout <= limits.MAX_TIMEOUT_SECONDS:
            raise InvalidArgumentError(
                f"timeout cannot be {timeout}; give more than 0 and up to "
                f"{limits.MAX_TIMEOUT_SECONDS} seconds, or none for no limit"
            )
        return build(
            process_pb2.RunProcessRequest,
            sandbox=self.id,
            **{"shell" if isinstance(command, str) else "argv": command},
            env=env and dict(env),
            cwd=cwd,
            user=user,
            timeout=timeout and timedelta(microseconds=math.ceil(timeout * 1e6)),
            request_id=str(uuid.uuid4()),
        )
