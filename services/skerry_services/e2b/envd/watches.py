"""Watching a folder: as a stream, or by polling a watch that the guest keeps."""

import posixpath
import uuid
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from aiohttp import web

from skerry._paths import from_wire
from skerry.errors import ResourceExhaustedError, SkerryError
from skerry.v1 import file_pb2 as pb
from skerry_services.e2b import limits
from skerry_services.e2b.envd import connect
from skerry_services.e2b.envd.filesystem import SERVICE, Place, to_entry
from skerry_services.e2b.envd.guests import Guest
from skerry_services.e2b.envd.timing import until
from skerry_services.e2b.files import shown
from skerry_services.e2b.wire import Json, Model

_TYPES = {
    pb.FileEvent.KIND_CREATED: "EVENT_TYPE_CREATE",
    pb.FileEvent.KIND_WRITTEN: "EVENT_TYPE_WRITE",
    pb.FileEvent.KIND_REMOVED: "EVENT_TYPE_REMOVE",
    pb.FileEvent.KIND_ATTRIBUTES: "EVENT_TYPE_CHMOD",
    pb.FileEvent.KIND_MOVED: "EVENT_TYPE_CREATE",
}
# At the end of the id of a watcher whose events are to describe their files.
_WITH_ENTRIES = "+entries"

routes = web.RouteTableDef()
service = connect.Service(SERVICE, routes)


class Watching(Place):
    recursive: bool = False
    include_entry: bool = False
    # No mount is refused, so this is always granted.
    allow_network_mounts: bool = False


class Watcher(Model):
    watcher_id: str


@service.streaming("WatchDir", Watching, {"keepalive": {}})
async def watch(guest: Guest, asked: Watching, timeout: float | None) -> AsyncGenerator[Json, None]:
    folder = (await guest.files.stat(asked.path)).path
    wanted = guest.files.request("WatchFiles", asked.path, recursive=asked.recursive)
    async with aclosing(until(timeout, guest.api.stream("WatchFiles", wanted))) as responses:
        await anext(responses)
        yield {"start": {}}
        async for response in responses:
            async for event in _to_events(guest, folder, response.events, asked.include_entry):
                yield {"filesystem": event}


@service.unary("CreateWatcher", Watching)
async def create(guest: Guest, asked: Watching) -> Json:
    wanted = guest.files.request("CreateWatch", asked.path, recursive=asked.recursive)
    created = await guest.api.call("CreateWatch", wanted)
    return {"watcherId": created.id + _WITH_ENTRIES * asked.include_entry}


@service.unary("GetWatcherEvents", Watcher)
async def poll(guest: Guest, asked: Watcher) -> Json:
    found, has_entries = await _gather(guest, asked), asked.watcher_id.endswith(_WITH_ENTRIES)
    events = _to_events(guest, found.path, found.events, has_entries)
    return {"events": [each async for each in events]}


@service.unary("RemoveWatcher", Watcher)
async def remove(guest: Guest, asked: Watcher) -> Json:
    await _poll(guest, asked, end=True)
    return {}


async def _gather(guest: Guest, watcher: Watcher) -> pb.Watch:
    """What does not fit is left for the next poll."""
    found, size_bytes = pb.Watch(has_more=True), 0
    while (
        found.has_more
        and len(found.events) < limits.MAX_LISTED_FILES
        and size_bytes < limits.MAX_LISTED_BYTES
    ):
        found.MergeFrom(more := await _poll(guest, watcher, end=False))
        found.has_more, size_bytes = more.has_more, size_bytes + more.ByteSize()
    return found


async def _poll(guest: Guest, watcher: Watcher, *, end: bool) -> pb.Watch:
    id = watcher.watcher_id.removesuffix(_WITH_ENTRIES)
    wanted = pb.PollWatchRequest(sandbox=guest.id, watch=id, end=end, request_id=str(uuid.uuid4()))
    found: pb.Watch = await guest.api.call_repeating("PollWatch", wanted)
    return found


async def _to_events(
    guest: Guest, folder: str, changes: Iterable[pb.FileEvent], has_entries: bool
) -> AsyncGenerator[Json, None]:
    def event(path: str, kind: str) -> Json:
        return {"name": posixpath.relpath(shown(path) or "/", shown(folder) or "/"), "type": kind}

    for change in changes:
        if change.kind not in _TYPES:
            raise ResourceExhaustedError("changes came faster than they were read; watch again")
        if change.kind == pb.FileEvent.KIND_MOVED:
            yield event(change.old_path, "EVENT_TYPE_RENAME")
        described = event(change.path, _TYPES[change.kind])
        if has_entries and change.kind != pb.FileEvent.KIND_REMOVED:
            # Anything may have become of the path since, and the event is true all the same.
            with suppress(SkerryError):
                described["entry"] = to_entry(await guest.files.stat(from_wire(change.path)))
        yield described
