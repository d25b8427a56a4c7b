"""Connecting, timeouts, pausing, forking and killing. E2B's pause is Skerry's suspend."""

import asyncio
import uuid

from aiohttp import web
from google.protobuf.duration_pb2 import Duration
from pydantic import Field

from skerry.errors import FailedPreconditionError, NotFoundError, UnavailableError
from skerry.v1 import process_pb2
from skerry.v1 import sandbox_pb2 as pb
from skerry_services.e2b import limits, wire
from skerry_services.e2b.control import describing
from skerry_services.e2b.failures import unsupported
from skerry_services.e2b.upstream import Api, with_key
from skerry_services.e2b.wire import Count, Json, Model, Seconds

# The reasons for which a deadline cannot be moved.
_RUN_IS_OVER = ("DEADLINE_PASSED", "WRONG_STATE")
_HEALTH_SECONDS = 5

routes = web.RouteTableDef()


class Connect(Model):
    timeout: Seconds = limits.DEFAULT_TIMEOUT_SECONDS
    memory: bool = True
    cpu_count: Count = 0
    memory_mib: Count = Field(0, alias="memoryMB")


class Timeout(Model):
    timeout: Seconds


class Pause(Model):
    memory: bool = True
    require_healthy_guest: bool = False


class Fork(Model):
    timeout: Seconds = 15
    count: int = Field(1, ge=1, lt=2**31)


@routes.post("/sandboxes/{id}/connect")
@routes.post("/v2/sandboxes/{id}/connect")
async def connect(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Connect)

    async def attempt() -> web.Response:
        sandbox = await describing.find(api, request.match_info["id"])
        is_paused = describing.state_of(sandbox) == "paused"
        await _bring_back(api, sandbox, asked, is_paused)
        # A sandbox that was made with no deadline is not given one by being looked at.
        only_later = not (is_paused and sandbox.deadline.after.seconds)
        sandbox = await _set_deadline(api, sandbox.id, asked.timeout, only_later)
        access = await describing.access(request, api, sandbox)
        return web.json_response(access, status=201 if is_paused else 200)

    # Its run may end between the look and the new deadline.
    return await api.repeating(attempt, lambda error: getattr(error, "reason", "") in _RUN_IS_OVER)


@routes.post("/sandboxes/{id}/timeout")
async def set_timeout(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Timeout)
    try:
        await _set_deadline(api, request.match_info["id"], asked.timeout)
    except FailedPreconditionError as error:
        if error.reason not in _RUN_IS_OVER:
            raise
        raise NotFoundError(str(error), "SANDBOX_NOT_FOUND") from None
    return wire.done()


@routes.post("/sandboxes/{id}/pause")
async def pause(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Pause)
    sandbox = await describing.find(api, request.match_info["id"])
    if sandbox.state == pb.Sandbox.STATE_SUSPENDED:
        raise FailedPreconditionError(f"sandbox {sandbox.id} is already paused")
    if asked.require_healthy_guest:
        await _check_health(api, sandbox.id)
    await _suspend(api, sandbox.id, disk_only=not asked.memory)
    return wire.done()


@routes.post("/sandboxes/{id}/fork")
async def fork(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, Fork)
    parent = await describing.find(api, request.match_info["id"])
    for mount in parent.volumes:
        # A copy would get a private clone, where the program expects it to write the volume.
        if not (mount.is_clone or mount.read_only):
            raise FailedPreconditionError(
                f"a fork would be a second writer of volume {mount.volume}, which can have one; "
                "fork a sandbox that has no volume",
                "VOLUME_IN_USE",
            )
    forked = await api.call_repeating(
        "ForkSandbox",
        pb.ForkSandboxRequest(sandbox=parent.id, count=asked.count, request_id=str(uuid.uuid4())),
    )

    async def finish(child: pb.Sandbox) -> Json:
        try:
            child = await _set_deadline(api, child.id, asked.timeout)
        except (FailedPreconditionError, NotFoundError) as error:
            return {"error": {"code": 409, "message": str(error)}}
        return {"sandbox": await describing.access(request, api, child)}

    return web.json_response(await asyncio.gather(*map(finish, forked.sandboxes)), status=201)


@routes.delete("/sandboxes/{id}")
async def kill(request: web.Request) -> web.Response:
    wanted = pb.DeleteSandboxRequest(sandbox=request.match_info["id"], request_id=str(uuid.uuid4()))
    await with_key(request).call_repeating("DeleteSandbox", wanted)
    return wire.done()


async def _bring_back(api: Api, sandbox: pb.Sandbox, asked: Connect, is_paused: bool) -> None:
    sizes = (asked.cpu_count or sandbox.vcpus, asked.memory_mib or sandbox.memory_mib)
    is_resized = sizes != (sandbox.vcpus, sandbox.memory_mib)
    if is_resized and not (is_paused and (sandbox.disk_only or not asked.memory)):
        raise unsupported(
            "another cpuCount or memoryMB for a sandbox that keeps its memory",
            "pause it, and resume it with a reboot",
        )
    if not is_paused:
        return
    if describing.is_overdue(sandbox):
        await _suspend(api, sandbox.id, sandbox.deadline.action == pb.Deadline.ACTION_SUSPEND_DISK)
    if is_resized or not asked.memory:
        reboot = pb.RebootSandboxRequest(
            sandbox=sandbox.id, vcpus=sizes[0], memory_mib=sizes[1], request_id=str(uuid.uuid4())
        )
        await api.call_repeating("RebootSandbox", reboot)
    else:
        await api.call_repeating("ResumeSandbox", pb.ResumeSandboxRequest(sandbox=sandbox.id))


async def _suspend(api: Api, id: str, disk_only: bool) -> None:
    wanted = pb.SuspendSandboxRequest(sandbox=id, disk_only=disk_only)
    await api.call_repeating("SuspendSandbox", wanted)


async def _set_deadline(api: Api, id: str, seconds: int, only_later: bool = False) -> pb.Sandbox:
    wanted = pb.SetSandboxDeadlineRequest(
        sandbox=id, after=Duration(seconds=seconds), only_later=only_later
    )
    sandbox: pb.Sandbox = await api.call_repeating("SetSandboxDeadline", wanted)
    return sandbox


async def _check_health(api: Api, id: str) -> None:
    try:
        async with asyncio.timeout(_HEALTH_SECONDS):
            await api.call("ListProcesses", process_pb2.ListProcessesRequest(sandbox=id))
    except TimeoutError:
        raise UnavailableError(f"sandbox {id} is not answering, so it was not paused") from None
