"""Whether a sandbox runs, and its variables."""

from aiohttp import web

from skerry.errors import FailedPreconditionError
from skerry.v1 import process_pb2
from skerry_services.e2b import wire
from skerry_services.e2b.control import describing
from skerry_services.e2b.envd.guests import Guest, guest_of
from skerry_services.e2b.envd.processes import ID_VARIABLE

routes = web.RouteTableDef()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    guest = guest_of(request)
    sandbox = await describing.find(guest.api, guest.id)
    if describing.state_of(sandbox) == "paused" and sandbox.idle.manual_wake:
        raise FailedPreconditionError(f"sandbox {guest.id} is paused", "SANDBOX_NOT_RUNNING")
    # The guest itself has to answer, which also wakes one that may be woken.
    wanted = process_pb2.ListProcessesRequest(sandbox=guest.id, page_size=1)
    await guest.api.call_repeating("ListProcesses", wanted)
    return wire.done()


@routes.get("/envs")
async def get_variables(request: web.Request) -> web.Response:
    return web.json_response(await variables(guest_of(request)))


async def variables(guest: Guest) -> dict[str, str]:
    return {ID_VARIABLE: guest.id, **(await describing.find(guest.api, guest.id)).env}
