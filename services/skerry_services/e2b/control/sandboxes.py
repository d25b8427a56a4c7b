"""Reading sandboxes, and changing their settings."""

import json
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from pydantic import AwareDatetime, Field

from skerry.errors import AbortedError, FailedPreconditionError, InvalidArgumentError, quoted
from skerry.v1 import metrics_pb2
from skerry.v1 import sandbox_pb2 as pb
from skerry_services.e2b import wire
from skerry_services.e2b.control import describing, names, network
from skerry_services.e2b.control.creating import Retention, blaming_the_options
from skerry_services.e2b.failures import unsupported
from skerry_services.e2b.upstream import with_key
from skerry_services.e2b.wire import Json, Model

_YEARS = (datetime(2, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC))

routes = web.RouteTableDef()


class Filter(wire.Page):
    metadata: str = ""
    state: str = ""
    order: Literal["asc", "desc"] = "desc"
    started_after: AwareDatetime | None = Field(None, ge=_YEARS[0], le=_YEARS[1])
    template: str = ""


class Period(Model):
    start: int | None = Field(None, ge=0, lt=2**37)
    end: int | None = Field(None, ge=0, lt=2**37)


class NetworkUpdate(network.Outbound):
    has_internet: bool = Field(True, alias="allow_internet_access")


class RetentionUpdate(Model):
    paused_retention_seconds: Retention | None = None


@routes.get("/v2/sandboxes")
async def list_sandboxes(request: web.Request) -> web.Response:
    api, asked = with_key(request), wire.query(request, Filter)
    states = wire.items(asked.state) or list(describing.STATES)
    if unknown := set(states).difference(describing.STATES):
        raise InvalidArgumentError(f"state cannot be {quoted(min(unknown))}; use running or paused")
    if names.split(asked.template)[1]:
        raise unsupported("a tag in the template filter", "give the template's name alone")
    pairs = parse_qsl(asked.metadata, keep_blank_values=True)
    wanted = pb.ListSandboxesRequest(
        **asked.fields,
        labels={unquote(key): unquote(value) for key, value in pairs} | {describing.LABEL: "true"},
        states=[each for state in states for each in describing.STATES[state]],
        source=names.split(asked.template)[0],
        oldest_first=asked.order == "asc",
    )
    if asked.started_after:
        wanted.created_since.FromDatetime(asked.started_after)
    page = await api.call_repeating("ListSandboxes", wanted)
    found = [describing.summary(each) for each in page.sandboxes]
    return wire.page([each for each in found if each["state"] in states], page.next_page_token)


@routes.get("/sandboxes/{id}")
async def get_sandbox(request: web.Request) -> web.Response:
    api = with_key(request)
    sandbox = await describing.find(api, request.match_info["id"])
    access = await describing.access(request, api, sandbox)
    return web.json_response(describing.detail(sandbox) | access)


@routes.get("/sandboxes/{id}/metrics")
async def get_metrics(request: web.Request) -> web.Response:
    api, period = with_key(request), wire.query(request, Period)
    wanted = metrics_pb2.GetSandboxMetricsRequest(sandbox=request.match_info["id"])
    if period.start is not None:
        wanted.start_time.seconds = period.start
    if period.end is not None:
        wanted.end_time.seconds, wanted.end_time.nanos = period.end, 999_999_999
    try:
        samples = (await api.call_repeating("GetSandboxMetrics", wanted)).samples
    except FailedPreconditionError:
        samples = []
    return web.json_response([_describe(sample) for sample in samples])


@routes.put("/sandboxes/{id}/network")
async def replace_network(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, NetworkUpdate)
    policy = network.to_policy(asked, asked.has_internet)
    given = asked.model_dump(mode="json", by_alias=True, exclude_unset=True)
    given.pop("allow_internet_access", None)
    replaced = {field.alias for field in network.Outbound.model_fields.values()}

    async def attempt() -> None:
        old = await describing.find(api, request.match_info["id"])
        options = describing.options_of(old)
        kept = {k: v for k, v in options.get("network", {}).items() if k not in replaced}
        options |= {"network": kept | given, "allowInternetAccess": asked.has_internet}
        secrets = set(old.secrets) - network.secrets_of(old.policy) | network.secrets_of(policy)
        new = pb.Sandbox(
            id=old.id,
            etag=old.etag,
            policy=policy,
            secrets=sorted(secrets),
            annotations={**old.annotations, describing.OPTIONS: json.dumps(options)},
        )
        update = pb.UpdateSandboxRequest(sandbox=new)
        update.update_mask.paths.extend(["policy", "secrets", "annotations"])
        await api.call("UpdateSandbox", update)

    with blaming_the_options():
        await api.repeating(attempt, lambda error: isinstance(error, AbortedError))
    return wire.done()


@routes.put("/sandboxes/{id}/paused-retention")
async def set_retention(request: web.Request) -> web.Response:
    api = with_key(request)
    asked = await wire.body(request, RetentionUpdate)
    old = await describing.find(api, request.match_info["id"])
    old.idle.keep_suspended.seconds = asked.paused_retention_seconds or 0
    update = pb.UpdateSandboxRequest(sandbox=pb.Sandbox(id=old.id, idle=old.idle))
    await api.call_repeating("UpdateSandbox", update)
    return wire.done()


def _describe(sample: metrics_pb2.Sample) -> Json:
    return {
        "timestamp": sample.time.ToJsonString(),
        "timestampUnix": sample.time.seconds,
        "cpuCount": sample.vcpus,
        "cpuUsedPct": round(sample.cpu_percent, 2),
        "memUsed": sample.memory_used_bytes,
        "memTotal": sample.memory_bytes,
        "memCache": sample.memory_cache_bytes,
        "diskUsed": sample.disk_used_bytes,
        "diskTotal": sample.disk_bytes,
    }
