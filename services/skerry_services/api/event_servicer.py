import asyncio
import logging
from collections.abc import AsyncIterator

import grpc

from skerry import limits
from skerry.errors import InvalidArgumentError, SkerryError
from skerry.v1 import event_pb2 as pb
from skerry.v1 import event_pb2_grpc
from skerry_common.interceptor import Context
from skerry_common.tasks import in_background
from skerry_services.api import requests
from skerry_services.api.auth import caller
from skerry_services.api.paging import Page
from skerry_services.api.parts import Parts
from skerry_store import events
from skerry_store.database import Database

_POLL_SECONDS = 0.25
_EXPIRY_SECONDS = 600

_log = logging.getLogger(__name__)


def register(parts: Parts, server: grpc.aio.Server) -> None:
    event_pb2_grpc.add_EventServiceServicer_to_server(EventServicer(parts.database), server)
    parts.service.resources.callback(in_background(_keep_expiring(parts.database)).cancel)


class EventServicer(event_pb2_grpc.EventServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def ListEvents(
        self, request: pb.ListEventsRequest, context: Context
    ) -> pb.ListEventsResponse:
        project_id = caller().project_id
        query = ("events", project_id, request.sandbox)
        page = Page(request.page_size, request.page_token, query, key_form="[0-9]{1,18}")
        sandbox_id = await requests.sandbox_id(self._database, request.sandbox)
        found = await events.newest(
            self._database, project_id, sandbox_id, int(page.after or 0), page.fetch
        )
        items, token = page.cut(found, lambda event: str(event.sequence))
        return pb.ListEventsResponse(events=items, next_page_token=token)

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Context
    ) -> AsyncIterator[pb.Event]:
        if request.after < 0:
            raise InvalidArgumentError(f"after cannot be {request.after}; give 0 or more")
        project_id = caller().project_id
        sandbox_id = await requests.sandbox_id(self._database, request.sandbox)
        log = await events.catch_up(self._database, project_id)
        after = request.after if request.HasField("after") else log.last
        log.check_continues(after)
        yield pb.Event(kind=pb.Event.KIND_WATCHING, sequence=after, sandbox=sandbox_id)
        while True:
            found, after = await events.following(
                self._database, project_id, sandbox_id, after, limits.MAX_PAGE_SIZE
            )
            for event in found:
                yield event
            if len(found) < limits.MAX_PAGE_SIZE:
                await asyncio.sleep(_POLL_SECONDS)


async def _keep_expiring(database: Database) -> None:
    while True:
        try:
            await events.expire(database)
        except SkerryError as error:
            _log.warning("old events are left for later: %s", error)
        await asyncio.sleep(_EXPIRY_SECONDS)
