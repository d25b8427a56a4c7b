import asyncio
import time

from google.protobuf.empty_pb2 import Empty
from opentelemetry import metrics, trace

from skerry.errors import AbortedError, InvalidArgumentError, NotFoundError, SkerryError, quoted
from skerry.v1 import node_pb2, node_pb2_grpc, sandbox_pb2_grpc
from skerry.v1 import sandbox_pb2 as pb
from skerry.v1.trace_pb2 import Trace
from skerry_common import ids, telemetry
from skerry_common.interceptor import Context
from skerry_common.tasks import in_background
from skerry_common.validation import check_request_id
from skerry_services.api import requests
from skerry_services.api.auth import caller
from skerry_services.api.intents import Intents
from skerry_services.api.paging import Page
from skerry_store import nodes, sandboxes
from skerry_store.database import Database
from skerry_store.lifecycle import State

_CREATE_SECONDS = metrics.get_meter("skerry").create_histogram(
    "skerry.sandbox.create.duration",
    unit="s",
    description="From a valid create request to a sandbox that can run a command",
    explicit_bucket_boundaries_advisory=[0.005 * 2 ** (step / 2) for step in range(28)],
)


class SandboxServicer(sandbox_pb2_grpc.SandboxServiceServicer):
    def __init__(self, database: Database, intents: Intents, profiles: requests.Profiles) -> None:
        self._database = database
        self._intents = intents
        self._profiles = profiles
        self._saving_traces: dict[str, asyncio.Task[None]] = {}

    async def CreateSandbox(self, request: pb.CreateSandboxRequest, context: Context) -> pb.Sandbox:
        spec, started = requests.to_spec(request.sandbox, self._profiles), time.monotonic()
        check_request_id(request.request_id)
        with telemetry.span("record"):
            id, is_new = await self._intents.record_create(caller(), spec, request.request_id)
        trace.get_current_span().set_attribute("skerry.sandbox.id", id)
        if not is_new:
            return to_message(await self._intents.finish_create(id))
        self._saving_traces[id] = in_background(self._save_trace(id, asyncio.current_task()))
        try:
            sandbox = await self._intents.finish_create(id)
            if sandbox.state in (State.DELETING, State.DELETED):
                raise AbortedError(f"sandbox {id} was deleted while it was being created")
            if sandbox.state == State.FAILED:
                await self._intents.delete(sandbox, "")
                raise AbortedError(
                    f"sandbox {id} ended as it started: {sandbox.failure}; try again"
                )
        except SkerryError as error:
            _CREATE_SECONDS.record(time.monotonic() - started, {"error.type": error.code.name})
            raise
        _CREATE_SECONDS.record(time.monotonic() - started, {"skerry.vmm": sandbox.vmm or ""})
        return to_message(sandbox)

    async def GetSandbox(self, request: pb.GetSandboxRequest, context: Context) -> pb.Sandbox:
        return to_message(await self._find(request.sandbox))

    async def ListSandboxes(
        self, request: pb.ListSandboxesRequest, context: Context
    ) -> pb.ListSandboxesResponse:
        requests.check_labels(request.labels)
        query = (caller().project_id, sorted(request.labels.items()))
        page = Page(request.page_size, request.page_token, query)
        found = await sandboxes.page(
            self._database, caller(), request.labels, page.after, page.fetch
        )
        items, token = page.cut([to_message(each) for each in found], lambda item: item.id)
        return pb.ListSandboxesResponse(sandboxes=items, next_page_token=token)

    async def UpdateSandbox(self, request: pb.UpdateSandboxRequest, context: Context) -> pb.Sandbox:
        check_request_id(request.request_id)
        asked = request.sandbox
        fields = set(request.update_mask.paths) or {field.name for field, _ in asked.ListFields()}
        fields.discard("etag")
        if fixed := sorted(fields - {"id", "policy", "secrets"}):
            raise InvalidArgumentError(
                f"{quoted(fixed[0])} cannot be changed; only policy and secrets can"
            )
        if not fields - {"id"}:
            raise InvalidArgumentError("there is nothing to change; give policy or secrets")
        policy = requests.to_rules(asked.policy, self._profiles) if "policy" in fields else None
        names = requests.to_secret_names(asked.secrets) if "secrets" in fields else None
        sandbox = await self._find(asked.id)
        return to_message(
            await self._intents.update(
                caller(), sandbox, policy, names, asked.etag, request.request_id
            )
        )

    async def DeleteSandbox(self, request: pb.DeleteSandboxRequest, context: Context) -> Empty:
        check_request_id(request.request_id)
        try:
            sandbox = await sandboxes.deleted_by(
                self._database, caller(), request.request_id, requests.reference(request.sandbox)
            ) or await self._find(request.sandbox)
        except NotFoundError:
            if request.allow_missing:
                return Empty()
            raise
        await self._intents.delete(sandbox, request.request_id)
        return Empty()

    async def GetSandboxTrace(self, request: pb.GetSandboxTraceRequest, context: Context) -> Trace:
        id = request.sandbox
        if not ids.has_form(sandboxes.ID_PREFIX, id):
            id = (await self._find(id)).id
        if saving := self._saving_traces.get(id):
            await asyncio.wait([saving])
        if stored := await sandboxes.find_trace(self._database, caller(), id):
            return Trace.FromString(stored)
        await self._find(id)
        raise NotFoundError(
            f"sandbox {id} has no trace, because its create was cut short", "TRACE_NOT_FOUND"
        )

    async def _find(self, id_or_name: str) -> sandboxes.Sandbox:
        return await requests.find_sandbox(self._database, id_or_name)

    async def _save_trace(self, id: str, create: asyncio.Task[object] | None) -> None:
        """Waits for the create's outermost span to end, so its caller does not wait for this."""
        assert create is not None
        try:
            await asyncio.wait([create])
            await sandboxes.save_trace(self._database, id, telemetry.gathered().SerializeToString())
        finally:
            del self._saving_traces[id]


class NodeServicer(node_pb2_grpc.NodeServiceServicer):
    def __init__(self, database: Database) -> None:
        self._database = database

    async def ListNodes(
        self, request: node_pb2.ListNodesRequest, context: Context
    ) -> node_pb2.ListNodesResponse:
        page = Page(request.page_size, request.page_token, "nodes")
        found = await nodes.page(self._database, page.after, page.fetch)
        items, token = page.cut(found, lambda node: node.name)
        return node_pb2.ListNodesResponse(nodes=items, next_page_token=token)


def to_message(sandbox: sandboxes.Sandbox) -> pb.Sandbox:
    chosen = dict(vars(sandbox.spec))
    message = pb.Sandbox(
        policy=pb.Policy(allow=chosen.pop("allow"), deny=chosen.pop("deny")),
        id=sandbox.id,
        etag=str(sandbox.egress_version),
        state=pb.Sandbox.State.Value(f"STATE_{sandbox.state.name}"),
        failure=sandbox.failure or "",
        node=sandbox.node or "",
        vmm=sandbox.vmm or "",
        **chosen,
    )
    message.create_time.FromDatetime(sandbox.create_time)
    return message
