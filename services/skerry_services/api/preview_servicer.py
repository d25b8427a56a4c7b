import hmac
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, quoted
from skerry.ports import DEFAULT_PREVIEW_SECONDS, MAX_PORT, MAX_PREVIEW_SECONDS
from skerry.v1 import preview_pb2 as pb
from skerry.v1 import preview_pb2_grpc
from skerry_common import ids
from skerry_common.interceptor import Context
from skerry_common.validation import check_range, check_request_id
from skerry_services.api import requests
from skerry_services.api.auth import callers_key, key_id
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_services.api.previews.limits import MAX_PREVIEWS
from skerry_services.api.previews.links import TOKEN_PARAMETER, TOKEN_PREFIX, Origins
from skerry_store import previews, receipts
from skerry_store.database import Database


def register(parts: Parts, server: grpc.aio.Server) -> None:
    servicer = PreviewServicer(parts.database, Origins.of(parts.service.settings))
    preview_pb2_grpc.add_PreviewServiceServicer_to_server(servicer, server)


class PreviewServicer(preview_pb2_grpc.PreviewServiceServicer):
    def __init__(self, database: Database, origins: Origins) -> None:
        self._database = database
        self._origins = origins

    async def CreatePreview(self, request: pb.CreatePreviewRequest, context: Context) -> pb.Preview:
        asked, seconds = request.preview, float(DEFAULT_PREVIEW_SECONDS)
        if asked.HasField("ttl"):
            seconds = asked.ttl.seconds + asked.ttl.nanos / 1e9
        check_range("ttl in seconds", seconds, 1, MAX_PREVIEW_SECONDS)
        check_range("port", asked.port, 1, MAX_PORT)
        check_request_id(request.request_id)
        sandbox = await requests.find_sandbox(self._database, asked.sandbox)
        await previews.expire(self._database)
        async with self._database.transaction() as transaction:
            await previews.lock(transaction, sandbox.id)
            live = await previews.page(transaction, sandbox.id, "", MAX_PREVIEWS)
            preview = next((each for each in live if each.request_id == request.request_id), None)
            if preview is None and len(live) == MAX_PREVIEWS:
                raise ResourceExhaustedError(
                    f"sandbox {sandbox.id} already has {MAX_PREVIEWS} previews; revoke one",
                    "TOO_MANY_PREVIEWS",
                )
            if preview is None:
                id, ttl = ids.new(previews.ID_PREFIX), timedelta(seconds=seconds)
                preview = await previews.insert(
                    *(transaction, id, sandbox.id, asked.port, _token(id), ttl),
                    request.request_id,
                    key_id(),
                )
        token = _token(preview.id)
        if (preview.port, preview.digest) != (asked.port, previews.digest(token)):
            raise InvalidArgumentError(
                "request_id was used for another port or with another key; give a new one",
                "REQUEST_ID_REUSED",
            )
        message = self._to_message(preview)
        message.token, message.url = token, f"{message.origin}/?{TOKEN_PARAMETER}={token}"
        return message

    async def GetPreview(self, request: pb.GetPreviewRequest, context: Context) -> pb.Preview:
        sandbox = await requests.find_sandbox(self._database, request.sandbox)
        id = ids.checked(request.preview)
        if preview := await previews.find(self._database, sandbox.id, id):
            return self._to_message(preview)
        raise _missing(sandbox.id, id)

    async def ListPreviews(
        self, request: pb.ListPreviewsRequest, context: Context
    ) -> pb.ListPreviewsResponse:
        sandbox = await requests.find_sandbox(self._database, request.sandbox)
        page = Page(request.page_size, request.page_token, ("previews", sandbox.id))
        found = await previews.page(self._database, sandbox.id, page.after, page.fetch)
        items, token = page.cut([self._to_message(each) for each in found], lambda item: item.id)
        return pb.ListPreviewsResponse(previews=items, next_page_token=token)

    async def DeletePreview(self, request: pb.DeletePreviewRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        sandbox = await requests.find_sandbox(self._database, request.sandbox)
        id = ids.checked(request.preview)
        async with self._database.transaction() as transaction:
            subject = ("delete preview", sandbox.id, id)
            is_new = await receipts.claim(transaction, *subject, request_id=request.request_id)
            if is_new and not await previews.delete(transaction, sandbox.id, id):
                raise _missing(sandbox.id, id)
        return Empty()

    def _to_message(self, preview: previews.Preview) -> pb.Preview:
        same = ("id", "port", "create_time", "expire_time")
        values: dict[str, Any] = {name: getattr(preview, name) for name in same}
        return pb.Preview(
            sandbox=preview.sandbox_id, origin=self._origins.origin(preview.id), **values
        )


def _missing(sandbox_id: str, id: str) -> NotFoundError:
    return NotFoundError(
        f"sandbox {sandbox_id} has no preview {quoted(id)}; `skerry preview {sandbox_id}` lists "
        "the ones that it has",
        "PREVIEW_NOT_FOUND",
    )


def _token(id: str) -> str:
    """From the caller's key, so that a repeated create can give it again though it is not kept."""
    return TOKEN_PREFIX + hmac.new(callers_key().encode(), id.encode(), "sha256").hexdigest()
