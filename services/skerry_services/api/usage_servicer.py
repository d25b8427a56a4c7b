import asyncio
import logging
from datetime import UTC, datetime

import grpc

from skerry.errors import InvalidArgumentError, SkerryError
from skerry.v1 import usage_pb2 as pb
from skerry.v1 import usage_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.tasks import in_background
from skerry_services.api import requests
from skerry_services.api.auth import bearer
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import projects, usage
from skerry_store.database import Database

_MERGE_SECONDS = 600

_log = logging.getLogger(__name__)


def register(parts: Parts, server: grpc.aio.Server) -> None:
    usage_pb2_grpc.add_UsageServiceServicer_to_server(UsageServicer(parts.database), server)
    parts.service.resources.callback(in_background(_keep_merging(parts.database)).cancel)


class UsageServicer(usage_pb2_grpc.UsageServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def ListUsage(
        self, request: pb.ListUsageRequest, context: Context
    ) -> pb.ListUsageResponse:
        start, end = (requests.to_time(request, name) for name in ("start_time", "end_time"))
        query = ("usage", request.project, start, end)
        page = Page(request.page_size, request.page_token, query, r"[\w./ -]+")
        start = start or datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        if end and end <= start:
            raise InvalidArgumentError(
                f"the period would end before its start, {start:%F %T} UTC; give an earlier start"
            )
        only = request.project
        only = only and await projects.id_of(self._database, bearer(), only, ever=True)
        found = await usage.page(
            self._database, bearer(), only, (start, end), page.after, page.fetch
        )
        items, token = page.cut(found, usage.position)
        return pb.ListUsageResponse(usage=items, next_page_token=token)


async def _keep_merging(database: Database) -> None:
    while True:
        await asyncio.sleep(_MERGE_SECONDS)
        try:
            await usage.merge(database)
        except SkerryError as error:
            _log.warning("old usage is left for later: %s", error)
