from skerry.errors import NotFoundError, quoted
from skerry.internal.v1 import template_pb2 as pb
from skerry.internal.v1 import template_pb2_grpc
from skerry.internal.v1.common_pb2 import Template
from skerry_common.interceptor import Context
from skerry_services.template.snapshots import BaseSnapshots


class TemplateServicer(template_pb2_grpc.TemplateServiceServicer):
    def __init__(
        self, templates: list[Template], snapshots: BaseSnapshots, guest: pb.Guest
    ) -> None:
        self._guest = guest
        self._templates = {template.name: template for template in templates}
        self._snapshots = snapshots

    async def ListTemplates(
        self, request: pb.ListTemplatesRequest, context: Context
    ) -> pb.ListTemplatesResponse:
        return pb.ListTemplatesResponse(templates=self._templates.values())

    async def GetGuest(self, request: pb.GetGuestRequest, context: Context) -> pb.Guest:
        return self._guest

    async def GetBaseSnapshot(
        self, request: pb.GetBaseSnapshotRequest, context: Context
    ) -> pb.BaseSnapshot:
        template = self._templates.get(request.template)
        if template is None:
            raise NotFoundError(
                f"template {quoted(request.template)} is not on this node", "TEMPLATE_NOT_FOUND"
            )
        id = await self._snapshots.ensure(template, request.shape, request.disk_mib)
        return pb.BaseSnapshot(snapshot_id=id)
