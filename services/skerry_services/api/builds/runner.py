"""A build's life, from its row to its version. It lasts as long as the API that took it on."""

import asyncio
import time
from contextlib import suppress

from skerry import AsyncClient
from skerry.errors import (
    AbortedError,
    DeadlineExceededError,
    InvalidArgumentError,
    ResourceExhaustedError,
    SkerryError,
    printable,
)
from skerry.v1.template_pb2 import CreateBuildRequest
from skerry_common.interceptor import explaining_failures
from skerry_common.tasks import in_background
from skerry_common.validation import check_size
from skerry_services.api.auth import caller, callers_key
from skerry_services.api.builds import limits, sources
from skerry_services.api.builds.order import Order
from skerry_services.api.builds.stage import Stage
from skerry_services.api.builds.upkeep import INTERRUPTED
from skerry_services.api.builds.workshop import Workshop
from skerry_services.api.parts import Parts
from skerry_store import builds, templates
from skerry_store.builds import Build
from skerry_store.database import Database

_FLUSH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1


class Runner:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._tasks: set[asyncio.Task[None]] = set()
        parts.service.resources.push_async_callback(self._stop)

    async def reserve(self, draft: CreateBuildRequest) -> Build:
        """Returns a build that waits."""
        project_id, request_id = caller().project_id, draft.request_id
        draft.request_id = ""
        async with self._parts.database.transaction() as transaction:
            await builds.running(transaction, project_id)
            if earlier := await builds.created_by(transaction, project_id, request_id):
                return earlier
            build = await builds.insert(transaction, project_id, draft.name, request_id)
            return await builds.mark_waiting(transaction, build.id, draft.SerializeToString())

    async def begin(self, order: Order, *, may_join: bool) -> Build:
        """With `may_join`, a build of that template which is under way will do."""
        request, project_id = order.request, caller().project_id
        async with self._parts.database.transaction() as transaction:
            running = await builds.running(transaction, project_id)
            if earlier := await builds.created_by(transaction, project_id, request.request_id):
                if earlier.name != request.name:
                    raise InvalidArgumentError(
                        f"that request_id was for build {earlier.id}; use a new one",
                        "REQUEST_ID_REUSED",
                    )
                return earlier
            # A repeat of the request that completed it only learns how it is going.
            reserved = request.build and await builds.find(transaction, project_id, request.build)
            if reserved and reserved.name != request.name:
                raise InvalidArgumentError(
                    f"build {reserved.id} is of {reserved.name}; leave name out"
                )
            if reserved and reserved.state != "waiting":
                return reserved
            if may_join and (same := [each for each in running if each.name == request.name]):
                return same[0]
            if len(running) >= limits.MAX_RUNNING_BUILDS:
                raise ResourceExhaustedError(
                    f"{len(running)} builds are running, which is the limit; wait for one to end",
                    "TOO_MANY_BUILDS",
                )
            versions = await templates.count(transaction, project_id, request.name)
            check_size("with one more, the template", versions + 1, limits.MAX_VERSIONS, "versions")
            await check_tag_count(transaction, request.name, list(request.tags))
            build = await (
                builds.mark_begun(transaction, reserved.id)
                if reserved
                else builds.insert(transaction, project_id, request.name, request.request_id)
            )
        task = in_background(self._run(build.id, order))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return build

    async def _run(self, id: str, order: Order) -> None:
        parts = self._parts
        async with AsyncClient(parts.own_address, callers_key()) as client:
            workshop = Workshop(parts, client, caller(), id, order.spec)
            workshop.uses_cache = not order.request.no_cache
            stage = Stage(workshop, order)
            working = asyncio.create_task(self._work(id, order, workshop, stage))
            try:
                await self._attend(id, workshop, working)
            except asyncio.CancelledError:
                await builds.mark_failed(parts.database, id, INTERRUPTED)
                raise
            finally:
                working.cancel()
                await asyncio.wait([working])
                await workshop.close()
                await parts.controller.collect_garbage()
            if not working.cancelled():
                working.result()

    async def _attend(self, id: str, workshop: Workshop, working: asyncio.Task[None]) -> None:
        """Returns when the work is over, or the build has been ended from elsewhere."""
        last_beat = time.monotonic()
        while not (await asyncio.wait([working], timeout=_FLUSH_SECONDS))[0]:
            # If the database stays away, the work fails by itself.
            with suppress(SkerryError):
                await workshop.log.flush()
                if time.monotonic() - last_beat >= _HEARTBEAT_SECONDS:
                    last_beat = time.monotonic()
                    if not await builds.mark_alive(self._parts.database, id):
                        return

    async def _work(self, id: str, order: Order, workshop: Workshop, stage: Stage) -> None:
        database = self._parts.database
        try:
            with explaining_failures():
                try:
                    async with asyncio.timeout(order.seconds):
                        draft = await stage.build()
                except TimeoutError:
                    raise DeadlineExceededError(
                        f"the build's {order.seconds} s were up; give it a longer timeout"
                    ) from None
                finally:
                    await workshop.log.flush()
                # Whoever hears of the end then finds nothing left of the build.
                await workshop.close()
                async with database.transaction() as transaction:
                    version = await templates.insert(transaction, draft, id)
                    replaced = await templates.mark_tagged(transaction, version, order.request.tags)
                    heir = await sources.find(transaction, version)
                    if not await builds.mark_succeeded(transaction, id, version):
                        raise AbortedError("the build was cancelled")
                await self._parts.controller.renew_slots(replaced, heir)
        except SkerryError as error:
            with suppress(SkerryError):
                await workshop.close()
            failure = printable(f"{stage.doing}: {error}", 1000)
            await builds.mark_failed(
                database, id, failure, workshop.log.tail, error.reason, stage.line
            )

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=2)


async def check_tag_count(database: Database, name: str, added: list[str]) -> None:
    tags = {*await templates.tags(database, caller().project_id, name), *added}
    check_size("with that, the template", len(tags), limits.MAX_TAGS, "tags")
