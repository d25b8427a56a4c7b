"""Checkpoints. They are taken with `sandbox.checkpoint()`, and outlive their sandbox."""

import builtins
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from skerry._deriving import blocking
from skerry._messages import build
from skerry._transport import Transport
from skerry.v1 import checkpoint_pb2


@dataclass(frozen=True)
class Checkpoint:
    """`protos/skerry/v1/checkpoint.proto` describes each field."""

    id: str
    name: str
    sandbox: str
    disk_only: bool
    scheduled: bool
    vcpus: int
    memory_mib: int
    disk_mib: int
    stored_bytes: int
    freeze_seconds: float
    create_time: datetime

    @classmethod
    def from_message(cls, message: checkpoint_pb2.Checkpoint) -> Self:
        return cls(
            id=message.id,
            name=message.name,
            sandbox=message.sandbox,
            disk_only=message.disk_only,
            scheduled=message.scheduled,
            vcpus=message.vcpus,
            memory_mib=message.memory_mib,
            disk_mib=message.disk_mib,
            stored_bytes=message.stored_bytes,
            freeze_seconds=message.freeze.ToNanoseconds() / 1e9,
            create_time=message.create_time.ToDatetime(UTC),
        )


def reference(checkpoint: Checkpoint | str | None) -> str | None:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


class AsyncCheckpoints:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def get(self, checkpoint: str) -> Checkpoint:
        """Finds one by its id, or by a name that no other has."""
        request = build(checkpoint_pb2.GetCheckpointRequest, checkpoint=checkpoint)
        return Checkpoint.from_message(
            await self._transport.call_repeating("GetCheckpoint", request)
        )

    async def list(self, *, sandbox: str | None = None) -> builtins.list[Checkpoint]:
        """Returns the project's checkpoints or one sandbox's, newest first."""
        request = build(checkpoint_pb2.ListCheckpointsRequest, sandbox=sandbox)
        found = await self._transport.pages("ListCheckpoints", request, "checkpoints")
        return [Checkpoint.from_message(each) for each in found]

    async def delete(self, checkpoint: Checkpoint | str) -> None:
        """No other checkpoint, and no sandbox that was made from it, is harmed."""
        request = build(
            checkpoint_pb2.DeleteCheckpointRequest,
            checkpoint=reference(checkpoint),
            request_id=str(uuid.uuid4()),
        )
        await self._transport.call_repeating("DeleteCheckpoint", request)


class Checkpoints:
    def __init__(self, inner: AsyncCheckpoints) -> None:
        self._inner = inner

    get = blocking(AsyncCheckpoints.get)
    list = blocking(AsyncCheckpoints.list)
    delete = blocking(AsyncCheckpoints.delete)
