import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from google.protobuf.empty_pb2 import Empty

from skerry.internal.v1 import volume_pb2 as pb
from skerry.internal.v1 import volume_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.layout import Layout
from skerry_common.tasks import KeyedLock
from skerry_services.volume.pool import Pool

T = TypeVar("T")
Rest = TypeVarTuple("Rest")


class VolumeServicer(volume_pb2_grpc.VolumeServiceServicer):
    def __init__(self, layout: Layout, pool: Pool) -> None:
        self._layout = layout
        self._pool = pool
        self._turn = KeyedLock()

    async def ImportImage(
        self, request: pb.ImportImageRequest, context: Context
    ) -> pb.ImportImageResponse:
        return pb.ImportImageResponse(
            disk_mib=await self._in_turn(self._pool.import_image, request.image)
        )

    async def CloneDisk(self, request: pb.CloneDiskRequest, context: Context) -> Empty:
        source = (
            self._layout.image(request.image)
            if request.image
            else self._layout.snapshot(request.snapshot_id)
        )
        await self._in_turn(self._pool.clone_disk, request.machine_id, source, request.disk_mib)
        return Empty()

    async def DeleteDisk(self, request: pb.DeleteDiskRequest, context: Context) -> Empty:
        await self._in_turn(self._pool.delete_disk, request.machine_id)
        return Empty()

    async def CommitSnapshot(self, request: pb.CommitSnapshotRequest, context: Context) -> Empty:
        await self._in_turn(self._pool.commit_snapshot, request.machine_id, request.snapshot_id)
        return Empty()

    async def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, context: Context
    ) -> pb.ListSnapshotsResponse:
        return pb.ListSnapshotsResponse(snapshot_ids=self._pool.list_snapshots())

    async def DeleteSnapshot(self, request: pb.DeleteSnapshotRequest, context: Context) -> Empty:
        await self._in_turn(self._pool.delete_snapshot, request.snapshot_id)
        return Empty()

    async def GetPool(self, request: pb.GetPoolRequest, context: Context) -> pb.Pool:
        return pb.Pool(size_mib=self._pool.size_mib)

    async def _in_turn(self, operation: Callable[[str, *Rest], T], id: str, *rest: *Rest) -> T:
        async with self._turn(id):
            return await asyncio.to_thread(lambda: operation(id, *rest))
