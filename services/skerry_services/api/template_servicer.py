import asyncio
from collections.abc import AsyncIterator

import grpc
from google.protobuf.empty_pb2 import Empty

from skerry import limits
from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.v1 import template_pb2 as pb
from skerry.v1 import template_pb2_grpc
from skerry_common.calling import ACCEPTED
from skerry_common.interceptor import Context, ends_with_caller
from skerry_common.validation import check_request_id, check_text
from skerry_services.api import egress
from skerry_services.api.auth import admit, bearer, caller
from skerry_services.api.builds import catalogue, order, sources, uploading
from skerry_services.api.builds.runner import Runner, check_tag_count
from skerry_services.api.describing import build_for_role, template_for_role
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import builds, positions, receipts, templates, uploads

_LOG_PAGE = 16
_POLL_SECONDS = (0.01, 0.2)


def register(parts: Parts, server: grpc.aio.Server) -> None:
    template_pb2_grpc.add_TemplateServiceServicer_to_server(TemplateServicer(parts), server)


class TemplateServicer(template_pb2_grpc.TemplateServiceServicer):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._database = parts.database
        self._runner = Runner(parts)

    async def GetTemplate(self, request: pb.GetTemplateRequest, context: Context) -> pb.Template:
        template = await sources.find(self._database, request.template)
        return template_for_role(template.to_message(), bearer().role)

    async def ListTemplates(
        self, request: pb.ListTemplatesRequest, context: Context
    ) -> pb.ListTemplatesResponse:
        check_text("name", request.name, limits.MAX_REFERENCE_LENGTH)
        query = (caller().project_id, request.name)
        page = Page(request.page_size, request.page_token, ("templates", query))
        found = await templates.page(self._database, *query, page.after, page.fetch)
        shown = [template_for_role(each.to_message(), bearer().role) for each in found]
        items, token = page.cut(shown, positions.of)
        return pb.ListTemplatesResponse(templates=items, next_page_token=token)

    async def TagTemplate(self, request: pb.TagTemplateRequest, context: Context) -> pb.Template:
        check_request_id(request.request_id)
        order.check_tag(request.tag)
        replaced = {}
        async with self._database.transaction() as transaction:
            template = await sources.find(transaction, request.template)
            subject = ("tag template", caller().project_id, request.template, request.tag)
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                await check_tag_count(transaction, template.name, [request.tag])
                replaced = await templates.mark_tagged(transaction, template.id, [request.tag])
            template = await sources.find(transaction, template.id)
        await self._parts.controller.renew_slots(replaced, template)
        return template.to_message()

    async def DeleteTemplate(self, request: pb.DeleteTemplateRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        project_id = caller().project_id
        async with self._database.transaction() as transaction:
            subject = ("delete template", project_id, request.template)
            is_new = await receipts.claim(transaction, *subject, request_id=request.request_id)
            if is_new and not await templates.delete(
                transaction, project_id, *sources.split(request.template)
            ):
                raise await sources.no_such_template(transaction, request.template)
        await self._parts.controller.collect_garbage()
        return Empty()

    async def CreateBuild(self, request: pb.CreateBuildRequest, context: Context) -> pb.Build:
        may_join, profiles = False, self._parts.service.settings.egress_profiles
        if request.reserve_only:
            return (await self._runner.reserve(order.to_draft(request))).to_message()
        if request.build:
            request.build = (await self._find_build(request.build)).id
            draft = await builds.read_draft(self._database, request.build) or b""
            asked, request = request, pb.CreateBuildRequest.FromString(draft)
            request.MergeFrom(asked)
        if not (request.dockerfile or request.image or request.image_upload):
            if request.name not in catalogue.names():
                raise InvalidArgumentError(
                    f"there is nothing to build {quoted(request.name)} from; give a Dockerfile "
                    "that is not empty, or an image"
                )
            may_join = {field.name for field, _ in request.ListFields()} <= {"name", "request_id"}
            asked, request = request, await catalogue.recipe(self._parts.own_address, request.name)
            request.MergeFrom(asked)
        if not request.HasField("policy"):
            egress.fall_back_on_default(request.policy)
        checked = order.to_order(request, profiles)
        egress.check_ceiling(checked.spec.allow)
        if request.validate_only:
            return pb.Build(name=request.name)
        needed = {request.context_upload, request.image_upload, *request.named_contexts.values()}
        for sha256 in needed - {""}:
            await uploading.find(self._database, caller().project_id, sha256)
        return (await self._runner.begin(checked, may_join=may_join)).to_message()

    async def GetBuild(self, request: pb.GetBuildRequest, context: Context) -> pb.Build:
        return build_for_role((await self._find_build(request.build)).to_message(), bearer().role)

    async def ListBuilds(
        self, request: pb.ListBuildsRequest, context: Context
    ) -> pb.ListBuildsResponse:
        check_text("name", request.name, limits.MAX_REFERENCE_LENGTH)
        query = (caller().project_id, request.name)
        page = Page(request.page_size, request.page_token, ("builds", query))
        found = await builds.page(self._database, *query, page.after, page.fetch)
        shown = [build_for_role(each.to_message(), bearer().role) for each in found]
        items, token = page.cut(shown, positions.of)
        return pb.ListBuildsResponse(builds=items, next_page_token=token)

    async def WatchBuild(
        self, request: pb.WatchBuildRequest, context: Context
    ) -> AsyncIterator[pb.BuildEvent]:
        build, after = await self._find_build(request.build), min(request.after, 2**62)
        await context.send_initial_metadata([ACCEPTED])
        pause, longest_pause = _POLL_SECONDS
        while True:
            # The state was read first, and a log is whole before its build ends.
            pieces = await builds.read_log(self._database, build.id, after, _LOG_PAGE)
            for piece in pieces:
                yield piece
                after = piece.sequence
            if len(pieces) == _LOG_PAGE:
                continue
            if request.no_follow or build.state not in ("waiting", "running"):
                yield pb.BuildEvent(sequence=after + 1, end=build.to_message())
                return
            await asyncio.sleep(pause)
            pause = min(pause * 1.2, longest_pause)
            build = await self._find_build(build.id)

    async def CancelBuild(self, request: pb.CancelBuildRequest, context: Context) -> pb.Build:
        check_request_id(request.request_id)
        id = (await self._find_build(request.build)).id
        async with self._database.transaction() as transaction:
            subject = ("cancel build", caller().project_id, request.build)
            if await receipts.claim(transaction, *subject, request_id=request.request_id):
                await builds.mark_cancelled(transaction, id)
        return (await self._find_build(id)).to_message()

    @ends_with_caller
    async def CreateUpload(
        self, request_iterator: AsyncIterator[pb.CreateUploadRequest], context: Context
    ) -> pb.Upload:
        stream = aiter(request_iterator)
        first = await anext(stream, pb.CreateUploadRequest())
        await admit(self._database, first)
        if first.alias:
            uploading.check_alias(first.alias)

        async def pieces() -> AsyncIterator[bytes]:
            request: pb.CreateUploadRequest | None = first
            while request is not None:
                yield request.data
                if request.finish:
                    return
                request = await anext(stream, None)
            raise InvalidArgumentError("the upload ended with no `finish`; send it again")

        upload = await uploading.store(self._database, caller().project_id, pieces())
        if first.alias:
            await uploads.mark_aliased(self._database, upload.id, first.alias)
        return pb.Upload(sha256=upload.sha256, size_bytes=upload.size_bytes)

    async def GetUpload(self, request: pb.GetUploadRequest, context: Context) -> pb.Upload:
        upload = await uploading.find(self._database, caller().project_id, request.upload)
        return pb.Upload(sha256=upload.sha256, size_bytes=upload.size_bytes)

    async def _find_build(self, id_or_name: str) -> builds.Build:
        name, _ = sources.split(id_or_name)
        if build := await builds.find(self._database, caller().project_id, name):
            return build
        raise NotFoundError(
            f"there is no build {quoted(id_or_name)}; `skerry template builds` lists them",
            "BUILD_NOT_FOUND",
        )
