import grpc
from google.protobuf.empty_pb2 import Empty

from skerry import limits
from skerry.v1 import checkpoint_pb2 as pb
from skerry.v1 import checkpoint_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.validation import check_name, check_request_id, check_text
from skerry_services.api import requests
from skerry_services.api.auth import caller
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import checkpoints, positions, receipts
from skerry_store.lifecycle import Verb
from skerry_store.operations import Arguments


def register(parts: Parts, server: grpc.aio.Server) -> None:
    checkpoint_pb2_grpc.add_CheckpointServiceServicer_to_server(CheckpointServicer(parts), server)


class CheckpointServicer(checkpoint_pb2_grpc.CheckpointServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._database = parts.database
        self._controller = parts.controller
        self._intents = parts.intents

    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, context: Context
    ) -> pb.Checkpoint:
        asked = request.checkpoint
        if asked.name:
            check_name(asked.name, checkpoints.ID_PREFIX)
        sandbox = await requests.find_sandbox(self._database, asked.sandbox)
        arguments = Arguments(
            name=asked.name or None, takes_name=request.take_name, disk_only=asked.disk_only
        )
        (id,) = await self._intents.operate(
            sandbox.id, Verb.CHECKPOINT, arguments, request.request_id
        )
        return (await requests.find_checkpoint(self._database, id)).to_message()

    async def GetCheckpoint(
        self, request: pb.GetCheckpointRequest, context: Context
    ) -> pb.Checkpoint:
        return (await requests.find_checkpoint(self._database, request.checkpoint)).to_message()

    async def ListCheckpoints(
        self, request: pb.ListCheckpointsRequest, context: Context
    ) -> pb.ListCheckpointsResponse:
        check_text("name", request.name, limits.MAX_REFERENCE_LENGTH)
        query = ("checkpoints", caller().project_id, request.sandbox, request.name)
        page = Page(request.page_size, request.page_token, query)
        sandbox_id = await requests.sandbox_id(self._database, request.sandbox) or None
        found = await checkpoints.page(
            self._database, caller(), sandbox_id, request.name, page.after, page.fetch
        )
        items, token = page.cut([each.to_message() for each in found], positions.of)
        return pb.ListCheckpointsResponse(checkpoints=items, next_page_token=token)

    async def DeleteCheckpoint(
        self, request: pb.DeleteCheckpointRequest, context: Context
    ) -> Empty:
        check_request_id(request.request_id)
        async with self._database.transaction() as transaction:
            subject = ("delete checkpoint", caller().project_id, request.checkpoint)
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                checkpoint = await requests.find_checkpoint(transaction, request.checkpoint)
                await checkpoints.delete(transaction, checkpoint.id)
        await self._controller.collect_garbage()
        return Empty()
