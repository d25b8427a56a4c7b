"""Creating a sandbox, with E2B's defaults."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from aiohttp import web
from pydantic import Field

from skerry.errors import InvalidArgumentError, NotFoundError, quoted
from skerry.limits import DEFAULT_TEMPLATE, MAX_TIMER_SECONDS
from skerry.v1 import sandbox_pb2 as pb
from skerry_services.e2b import limits, wire
from skerry_services.e2b.control import describing, names, network, sources
from skerry_services.e2b.upstream import Api, with_key
from skerry_services.e2b.wire import Count, Model, Seconds

USER = "user"
Retention = Annotated[int, Field(ge=3600, le=MAX_TIMER_SECONDS)]

routes = web.RouteTableDef()


class AutoResume(Model):
    enabled: bool = False


class Mount(Model):
    name: str
    path: str


class NewSandbox(Model):
    template_id: str = Field(alias="templateID")
    timeout: Seconds = limits.DEFAULT_TIMEOUT_SECONDS
    cpu_count: Count = 0
    memory_mib: Count = Field(0, alias="memoryMB")
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = AutoResume()
    paused_retention_seconds: Retention | None = None
    # Every sandbox has a token, and the SDKs use it whatever they asked for.
    secure: bool = True
    has_internet: bool = Field(True, alias="allow_internet_access")
    net: network.Network = Field(network.Network(), alias="network")
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}
    volume_mounts: list[Mount] = []


@routes.post("/sandboxes")
@routes.post("/v2/sandboxes")
async def create(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, NewSandbox)
    sandbox = to_sandbox(asked)
    await _choose_source(api, asked.template_id, sandbox)
    key = request.headers.get("Idempotency-Key") or str(uuid.uuid4())
    request_id = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
    is_unsaid = asked.has_internet and not (asked.net.allow_out or asked.net.deny_out)
    wanted = pb.CreateSandboxRequest(
        sandbox=sandbox, request_id=request_id, prefer_egress_default=is_unsaid
    )
    with blaming_the_options():
        created = await api.call_repeating("CreateSandbox", wanted)
    return web.json_response(await describing.access(request, api, created), status=201)


def to_sandbox(asked: NewSandbox) -> pb.Sandbox:
    if own := [key for key in asked.metadata if key.startswith(describing.OWN_LABELS)]:
        raise InvalidArgumentError(f"the metadata key {quoted(own[0])} is Skerry's; choose another")
    if asked.auto_resume.enabled and not asked.auto_pause_memory:
        raise InvalidArgumentError("autoResume and autoPauseMemory=false cannot be used together")
    policy = network.to_policy(asked.net, asked.has_internet)
    options = asked.model_dump(
        mode="json", by_alias=True, exclude_unset=True, include={"net", "volume_mounts"}
    )
    options["allowInternetAccess"] = asked.has_internet
    sandbox = pb.Sandbox(
        vcpus=asked.cpu_count,
        memory_mib=asked.memory_mib,
        env={"E2B_SANDBOX": "true", "E2B_TEMPLATE_ID": asked.template_id} | asked.env_vars,
        labels=asked.metadata | {describing.LABEL: "true"},
        annotations={describing.OPTIONS: json.dumps(options)},
        policy=policy,
        secrets=sorted(network.secrets_of(policy)),
        ingress=network.to_ingress(asked.net),
        volumes=[pb.VolumeMount(volume=each.name, path=each.path) for each in asked.volume_mounts],
    )
    idle, deadline = sandbox.idle, sandbox.deadline
    idle.manual_wake = not asked.auto_resume.enabled
    idle.suspend_after.seconds = 0
    idle.keep_suspended.seconds = asked.paused_retention_seconds or 0
    # There 0 means at once, and here never.
    deadline.after.seconds = max(asked.timeout, 1)
    deadline.after_resume.seconds = max(asked.timeout, limits.DEFAULT_TIMEOUT_SECONDS)
    if asked.auto_pause:
        with_memory = asked.auto_pause_memory
        deadline.action = deadline.ACTION_SUSPEND if with_memory else deadline.ACTION_SUSPEND_DISK
    return sandbox


@contextmanager
def blaming_the_options() -> Iterator[None]:
    """The SDKs take any 404 to mean that the sandbox is gone."""
    try:
        yield
    except NotFoundError as error:
        if error.reason in ("SECRET_NOT_FOUND", "VOLUME_NOT_FOUND"):
            raise InvalidArgumentError(str(error), error.reason) from None
        raise


async def _choose_source(api: Api, reference: str, sandbox: pb.Sandbox) -> None:
    if names.is_base(reference):
        sandbox.template, sandbox.user = DEFAULT_TEMPLATE, USER
    elif names.is_checkpoint_id(reference):
        sandbox.checkpoint = names.to_checkpoint(reference)
    else:
        try:
            sandbox.template = (await sources.template(api, reference)).id
        except NotFoundError as error:
            sandbox.checkpoint = await sources.checkpoint_instead(api, reference, error)
