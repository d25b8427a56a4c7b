import asyncio
from collections.abc import AsyncIterator

import grpc

from skerry import limits
from skerry.errors import InvalidArgumentError
from skerry.v1 import audit_pb2 as pb
from skerry.v1 import audit_pb2_grpc
from skerry_common import hostnames, ids
from skerry_common.calling import ACCEPTED
from skerry_common.interceptor import Context
from skerry_common.validation import check_range
from skerry_services.api import requests
from skerry_services.api.auth import bearer, caller
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import audit, projects
from skerry_store.database import Database

_POLL_SECONDS = 0.25
_LAST_SECOND = 253_402_300_799


def register(parts: Parts, server: grpc.aio.Server) -> None:
    audit_pb2_grpc.add_AuditServiceServicer_to_server(AuditServicer(parts.database), server)


class AuditServicer(audit_pb2_grpc.AuditServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def ListAuditRecords(
        self, request: pb.ListAuditRecordsRequest, context: Context
    ) -> pb.ListAuditRecordsResponse:
        query = ("audit", caller().project_id, request.filter.SerializeToString())
        page = Page(request.page_size, request.page_token, query, key_form="[0-9]{1,18}")
        project_id, wanted = await self._settle(request.filter)
        found = await audit.newest(
            self._database, project_id, wanted, int(page.after or 0), page.fetch
        )
        items, token = page.cut(found, lambda record: str(record.sequence))
        return pb.ListAuditRecordsResponse(records=items, next_page_token=token)

    async def WatchAuditRecords(
        self, request: pb.WatchAuditRecordsRequest, context: Context
    ) -> AsyncIterator[pb.AuditRecord]:
        (project_id, wanted), after = await self._settle(request.filter), request.after
        await context.send_initial_metadata([ACCEPTED])
        while True:
            records, after = await audit.following(
                self._database, project_id, wanted, after, limits.MAX_PAGE_SIZE
            )
            for record in records:
                yield record
            if len(records) < limits.MAX_PAGE_SIZE:
                await asyncio.sleep(_POLL_SECONDS)

    async def _settle(self, wanted: pb.AuditFilter) -> tuple[str, pb.AuditFilter]:
        """Returns the project's id, and spells each part as the records do."""
        project_id = await projects.id_of(self._database, bearer(), wanted.project, ever=True)
        if project_id == caller().project_id:
            wanted.sandbox = await requests.sandbox_id(self._database, wanted.sandbox)
        elif wanted.sandbox and not ids.has_form(ids.SANDBOX_PREFIX, wanted.sandbox):
            raise InvalidArgumentError("a sandbox of another project is named by its id")
        wanted.host = hostnames.canonical(wanted.host.strip()) or wanted.host.strip()
        wanted.secret = wanted.secret.strip().lower()
        check_range("start_time in seconds", wanted.start_time.seconds, 0, _LAST_SECOND)
        if not 0 <= wanted.start_time.nanos < 10**9:
            raise InvalidArgumentError("start_time is not a valid time")
        return project_id, wanted
