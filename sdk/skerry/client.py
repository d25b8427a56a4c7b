"""The way in: create, find and list."""

import asyncio
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from skerry import config, timers
from skerry._messages import as_list, build, to_policy
from skerry._transport import AsyncTransport, Transport
from skerry.audit import AsyncAudit
from skerry.checkpoints import AsyncCheckpoints, Checkpoint, reference
from skerry.cluster import AsyncCluster
from skerry.errors import SkerryError
from skerry.events import AsyncEvents
from skerry.keys import AsyncKeys
from skerry.nodes import AsyncNodes
from skerry.organisations import AsyncOrganisations
from skerry.projects import AsyncProjects
from skerry.sandbox import AsyncSandbox
from skerry.secrets import AsyncSecrets
from skerry.templates import AsyncTemplates
from skerry.timers import Idle, Schedule
from skerry.traces import Trace
from skerry.v1 import sandbox_pb2
from skerry.volumes import AsyncVolumes, Mounts, to_messages


class AsyncClient:
    """With no arguments it uses `SKERRY_URL` and `SKERRY_API_KEY`, or this machine's own stack."""

    _transport_type: type[Transport] = AsyncTransport

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        ca_file: str | Path | None = None,
    ) -> None:
        self._transport = self._transport_type(config.find(url, api_key, ca_file))
        self.checkpoints = AsyncCheckpoints(self._transport)
        self.templates = AsyncTemplates(self._transport)
        self.volumes = AsyncVolumes(self._transport)
        self.cluster = AsyncCluster(self._transport)
        self.events = AsyncEvents(self._transport)
        self.secrets = AsyncSecrets(self._transport)
        self.audit = AsyncAudit(self._transport)
        self.organisations = AsyncOrganisations(self._transport)
        self.projects = AsyncProjects(self._transport)
        self.keys = AsyncKeys(self._transport)
        self.nodes = AsyncNodes(self._transport)

    async def create(
        self,
        *,
        name: str | None = None,
        template: str | None = None,
        checkpoint: Checkpoint | str | None = None,
        cold_boot: bool = False,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        cwd: str | None = None,
        labels: Mapping[str, str] | None = None,
        allow: str | Iterable[str] | None = None,
        deny: str | Iterable[str] | None = None,
        secrets: str | Iterable[str] | None = None,
        volumes: Mounts | None = None,
        idle: Idle | None = None,
        schedule: Schedule | None = None,
        restore_if_lost: bool = False,
        request_id: str | None = None,
    ) -> AsyncSandbox:
        """Returns a sandbox that can run a command. As a context manager, it deletes itself.

        It can reach only what `allow` names, or with no rules what the project's default does.
        `secrets` are added to its requests on the way.
        Each of `volumes` is `NAME:PATH`, or `NAME:PATH:ro`. With `restore_if_lost`, the loss of its
        node takes it back to its latest checkpoint, on another.

        A second create with the same `request_id` returns the same sandbox. Without one, a create
        that is interrupted or cancelled waits for its sandbox and deletes it.
        """
        sandbox = build(
            sandbox_pb2.Sandbox,
            name=name,
            template=template,
            vcpus=vcpus,
            memory_mib=memory_mib,
            disk_mib=disk_mib,
            env=env and dict(env),
            user=user,
            cwd=cwd,
            labels=labels and dict(labels),
            policy=to_policy(allow, deny),
            secrets=as_list(secrets),
            volumes=to_messages(volumes),
            checkpoint=reference(checkpoint),
            idle=timers.to_fields(idle),
            schedule=timers.to_fields(schedule),
            restore_if_lost=restore_if_lost,
        )
        request = build(
            sandbox_pb2.CreateSandboxRequest,
            sandbox=sandbox,
            cold_boot=cold_boot,
            request_id=request_id or str(uuid.uuid4()),
        )

        async def send() -> AsyncSandbox:
            created = await self._transport.call_repeating("CreateSandbox", request)
            return AsyncSandbox(self._transport, created)

        try:
            return await send()
        except (KeyboardInterrupt, asyncio.CancelledError):
            # The create goes on without its caller, who would never learn the id.
            if request_id is None:
                with suppress(SkerryError):
                    await (await send()).delete()
            raise

    async def get(self, sandbox: str) -> AsyncSandbox:
        """Finds a sandbox by its id or its name."""
        request = build(sandbox_pb2.GetSandboxRequest, sandbox=sandbox)
        found = await self._transport.call_repeating("GetSandbox", request)
        return AsyncSandbox(self._transport, found)

    async def list(self, *, labels: Mapping[str, str] | None = None) -> list[AsyncSandbox]:
        """Returns the sandboxes that have all of `labels`, newest first, from every page."""
        request = build(sandbox_pb2.ListSandboxesRequest, labels=labels and dict(labels))
        found = await self._transport.pages("ListSandboxes", request, "sandboxes")
        return [AsyncSandbox(self._transport, sandbox) for sandbox in found]

    async def trace(self, sandbox: str) -> Trace:
        """Returns the spans of a sandbox's create. By id, it works after the sandbox is deleted."""
        request = build(sandbox_pb2.GetSandboxTraceRequest, sandbox=sandbox)
        return Trace.from_message(await self._transport.call_repeating("GetSandboxTrace", request))

    async def close(self) -> None:
        """Closes the connection. Sandboxes go on running."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
