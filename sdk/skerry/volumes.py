"""Volumes: disks that outlive sandboxes. A sandbox is given them by `client.create`."""

import builtins
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from skerry._deriving import blocking
from skerry._messages import build
from skerry._transport import Transport
from skerry.errors import InvalidArgumentError, quoted
from skerry.v1 import sandbox_pb2, volume_pb2


@dataclass(frozen=True)
class Volume:
    """`protos/skerry/v1/volume.proto` describes each field."""

    id: str
    name: str
    size_mib: int
    writer: str
    readers: list[str]
    create_time: datetime
    update_time: datetime

    @classmethod
    def from_message(cls, message: volume_pb2.Volume) -> Self:
        times = (time.ToDatetime(UTC) for time in (message.create_time, message.update_time))
        return cls(
            message.id, message.name, message.size_mib, message.writer, [*message.readers], *times
        )


@dataclass(frozen=True)
class Mount:
    """A volume in a sandbox. A clone is a copy, from a checkpoint or a fork."""

    volume: str
    path: str
    read_only: bool = False
    is_clone: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `NAME:PATH`, with `:ro` after it for a reader."""
        volume, _, path = text.partition(":")
        if not (volume and path):
            raise InvalidArgumentError(
                f"a volume cannot be {quoted(text)}; give NAME:PATH, or NAME:PATH:ro"
            )
        head, _, mode = path.rpartition(":")
        if head and mode.lower() not in ("ro", "rw"):
            raise InvalidArgumentError(f"a volume's mode cannot be {quoted(mode)}; give ro or rw")
        return cls(volume, head or path, bool(head) and mode.lower() == "ro")


Mounts = str | Mount | Iterable[str | Mount] | Mapping[str, str]


def to_messages(mounts: Mounts | None) -> list[sandbox_pb2.VolumeMount]:
    if isinstance(mounts, Mapping):
        mounts = [f"{volume}:{path}" for volume, path in mounts.items()]
    listed = [mounts] if isinstance(mounts, str | Mount) else mounts or ()
    parsed = (each if isinstance(each, Mount) else Mount.parse(str(each)) for each in listed)
    return [build(sandbox_pb2.VolumeMount, **vars(mount)) for mount in parsed]


class AsyncVolumes:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create(self, name: str, *, size_mib: int | None = None) -> Volume:
        """Returns an empty volume, which takes space only as it is written."""
        request = volume_pb2.CreateVolumeRequest(
            volume=build(volume_pb2.Volume, name=name, size_mib=size_mib),
            request_id=str(uuid.uuid4()),
        )
        return Volume.from_message(await self._transport.call_repeating("CreateVolume", request))

    async def get(self, volume: str) -> Volume:
        """Finds one by its id or its name."""
        request = build(volume_pb2.GetVolumeRequest, volume=volume)
        return Volume.from_message(await self._transport.call_repeating("GetVolume", request))

    async def list(self) -> builtins.list[Volume]:
        """Returns the project's volumes, by name."""
        request = volume_pb2.ListVolumesRequest()
        found = await self._transport.pages("ListVolumes", request, "volumes")
        return [Volume.from_message(each) for each in found]

    async def release(self, volume: str) -> Volume:
        """Takes it from sandboxes whose delete cannot finish, and gives up what they wrote."""
        request = build(
            volume_pb2.ReleaseVolumeRequest, volume=volume, request_id=str(uuid.uuid4())
        )
        return Volume.from_message(await self._transport.call_repeating("ReleaseVolume", request))

    async def delete(self, volume: str) -> None:
        """Destroys its files. It is refused while a sandbox holds it."""
        request = build(volume_pb2.DeleteVolumeRequest, volume=volume, request_id=str(uuid.uuid4()))
        await self._transport.call_repeating("DeleteVolume", request)


class Volumes:
    def __init__(self, inner: AsyncVolumes) -> None:
        self._inner = inner

    create = blocking(AsyncVolumes.create)
    get = blocking(AsyncVolumes.get)
    list = blocking(AsyncVolumes.list)
    release = blocking(AsyncVolumes.release)
    delete = blocking(AsyncVolumes.delete)
