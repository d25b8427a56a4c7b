"""A sandbox as E2B describes one."""

import json
import time

from aiohttp import web
from google.protobuf.timestamp_pb2 import Timestamp

from skerry.errors import NotFoundError
from skerry.limits import MAX_TIMER_SECONDS
from skerry.v1 import sandbox_pb2 as pb
from skerry.v1.access_pb2 import CreateAccessTokenRequest
from skerry_services.e2b.upstream import Api
from skerry_services.e2b.wire import Json

# Under which `get_host` names a sandbox's ports.
DOMAIN = web.AppKey("domain", str)
# The SDKs use it to tell what a sandbox can do.
ENVD_VERSION = "0.6.4"
OWN_LABELS = "skerry."
LABEL = f"{OWN_LABELS}e2b"
# The annotation that keeps options as they were given, for the answers that repeat them.
OPTIONS = "e2b.options"
STATES = {
    "running": [pb.Sandbox.STATE_RUNNING],
    "paused": [pb.Sandbox.STATE_PAUSED, pb.Sandbox.STATE_SUSPENDED, pb.Sandbox.STATE_RESUMING],
}


def is_overdue(sandbox: pb.Sandbox) -> bool:
    deadline = sandbox.deadline
    return deadline.HasField("time") and deadline.time.ToNanoseconds() <= time.time_ns()


def pauses(sandbox: pb.Sandbox) -> bool:
    return sandbox.deadline.action in (pb.Deadline.ACTION_SUSPEND, pb.Deadline.ACTION_SUSPEND_DISK)


def state_of(sandbox: pb.Sandbox) -> str | None:
    """Nothing, for one that E2B would no longer know. A deadline counts from its very instant."""
    state = next((name for name, states in STATES.items() if sandbox.state in states), None)
    if state and is_overdue(sandbox):
        return "paused" if pauses(sandbox) else None
    return state


async def find(api: Api, id: str) -> pb.Sandbox:
    sandbox: pb.Sandbox = await api.call_repeating("GetSandbox", pb.GetSandboxRequest(sandbox=id))
    if not state_of(sandbox):
        why = sandbox.failure or "it was killed, or its timeout has passed"
        raise NotFoundError(f"sandbox {sandbox.id} has ended: {why}", "SANDBOX_NOT_FOUND")
    return sandbox


def options_of(sandbox: pb.Sandbox) -> Json:
    """Any client can change an annotation."""
    try:
        options = json.loads(sandbox.annotations.get(OPTIONS, "{}"))
    except (ValueError, RecursionError):
        return {}
    is_sound = isinstance(options, dict) and isinstance(options.get("network", {}), dict)
    return options if is_sound else {}


async def access(request: web.Request, api: Api, sandbox: pb.Sandbox) -> Json:
    """What an SDK needs in order to use it."""
    fields = _identity(sandbox) | {"domain": request.app[DOMAIN]}
    fields["envdAccessToken"] = await api.token(CreateAccessTokenRequest(sandbox=sandbox.id))
    if not sandbox.ingress.public:
        fields["trafficAccessToken"] = await api.token(CreateAccessTokenRequest(ports=sandbox.id))
    return fields


def summary(sandbox: pb.Sandbox) -> Json:
    kept, is_paused = sandbox.idle.keep_suspended.seconds, state_of(sandbox) == "paused"
    end = sandbox.state_time if is_paused else _after(sandbox.create_time, MAX_TIMER_SECONDS)
    end = sandbox.deadline.time if sandbox.deadline.HasField("time") else end
    return _identity(sandbox) | {
        "startedAt": sandbox.create_time.ToJsonString(),
        "endAt": end.ToJsonString(),
        "diskSizeMB": sandbox.disk_mib,
        "state": state_of(sandbox),
        "pausedRetentionSeconds": kept or None,
        "expiresAt": _after(end, kept).ToJsonString() if kept and is_paused else None,
        "metadata": {k: v for k, v in sandbox.labels.items() if not k.startswith(OWN_LABELS)},
        "volumeMounts": options_of(sandbox).get("volumeMounts", []),
    }


def detail(sandbox: pb.Sandbox) -> Json:
    fields = options_of(sandbox) | summary(sandbox)
    fields["lifecycle"] = {
        "autoResume": not sandbox.idle.manual_wake,
        "onTimeout": "pause" if pauses(sandbox) else "kill",
    }
    if fields["state"] == "paused":
        fields["pauseMode"] = "filesystem" if sandbox.disk_only else "full"
    return fields


def _identity(sandbox: pb.Sandbox) -> Json:
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.checkpoint or sandbox.template,
        "alias": sandbox.template,
        "clientID": sandbox.node,
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory_mib,
    }


def _after(moment: Timestamp, seconds: int) -> Timestamp:
    return Timestamp(seconds=moment.seconds + seconds, nanos=moment.nanos)
