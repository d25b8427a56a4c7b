from contextlib import suppress

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry import limits
from skerry.errors import AlreadyExistsError, NotFoundError
from skerry.v1 import volume_pb2 as pb
from skerry.v1 import volume_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.validation import check_name, check_range, check_request_id
from skerry_services.api import keepers
from skerry_services.api.auth import caller
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import receipts, volumes


def register(parts: Parts, server: grpc.aio.Server) -> None:
    volume_pb2_grpc.add_VolumeServiceServicer_to_server(VolumeServicer(parts), server)


class VolumeServicer(volume_pb2_grpc.VolumeServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._controller = parts.controller
        self._intents = parts.intents

    async def CreateVolume(self, request: pb.CreateVolumeRequest, context: Context) -> pb.Volume:
        name, size_mib = request.volume.name, request.volume.size_mib or limits.DEFAULT_DISK_MIB
        check_name(name, volumes.ID_PREFIX)
        check_range("size_mib", size_mib, limits.MIN_VOLUME_MIB, limits.MAX_DISK_MIB)
        check_request_id(request.request_id)
        project_id = caller().project_id
        async with self._database.transaction() as transaction:
            subject = ("create volume", project_id, name, str(size_mib))
            is_new = await receipts.claim(transaction, *subject, request_id=request.request_id)
            if is_new and not await volumes.insert(transaction, project_id, name, size_mib):
                raise AlreadyExistsError(
                    f"a volume is already named {name!r}; delete it or choose another name",
                    "NAME_TAKEN",
                )
            return (await volumes.find(transaction, project_id, name)).to_message()

    async def GetVolume(self, request: pb.GetVolumeRequest, context: Context) -> pb.Volume:
        return (
            await volumes.find(self._database, caller().project_id, request.volume)
        ).to_message()

    async def ListVolumes(
        self, request: pb.ListVolumesRequest, context: Context
    ) -> pb.ListVolumesResponse:
        project_id = caller().project_id
        page = Page(request.page_size, request.page_token, ("volumes", project_id), r"[\w.-]+")
        found = await volumes.page(self._database, project_id, page.after, page.fetch)
        items, token = page.cut([each.to_message() for each in found], lambda item: item.name)
        return pb.ListVolumesResponse(volumes=items, next_page_token=token)

    async def ReleaseVolume(self, request: pb.ReleaseVolumeRequest, context: Context) -> pb.Volume:
        check_request_id(request.request_id)
        project_id = caller().project_id
        async with self._database.transaction() as transaction:
            id = (await volumes.find(transaction, project_id, request.volume)).id
            if await receipts.claim(transaction, "release", id, request_id=request.request_id):
                await volumes.release(transaction, project_id, id)
            return (await volumes.find(transaction, project_id, id)).to_message()

    async def DeleteVolume(self, request: pb.DeleteVolumeRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        project_id = caller().project_id
        # A repeat finds the volume gone, and succeeds by its receipt.
        with suppress(NotFoundError):
            await keepers.dismiss(self._database, self._intents, [request.volume])
        async with self._database.transaction() as transaction:
            subject = ("delete volume", project_id, request.volume)
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                volume = await volumes.find(transaction, project_id, request.volume)
                await volumes.delete(transaction, project_id, volume.id)
        await self._controller.collect_garbage()
        return Empty()
