"""Create, get, list and delete, through the SDK and through plain gRPC."""

import asyncio
import hashlib
import uuid

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from skerry import Client, errors
from skerry._services import METHODS
from skerry.v1 import (
    process_pb2,
    process_pb2_grpc,
    sandbox_pb2_grpc,
)
from skerry.v1 import sandbox_pb2 as pb
from tests.support.tenants import Tenant

PUBLIC_METHODS = list(METHODS.values())


@pytest.fixture
def rpc(stack):
    with stack.channel() as channel:
        stubs = (sandbox_pb2_grpc.SandboxServiceStub, process_pb2_grpc.ProcessServiceStub)
        methods = {name: m for stub in stubs for name, m in vars(stub(channel)).items()}
        yield lambda name, request: methods[name](request, metadata=stack.metadata)


def test_a_name_is_unique_works_as_an_id_and_is_freed_by_delete(stack):
    client, before = stack.client, stack.sandbox_traces()
    with client.create(name="Build_1.x") as first:
        assert (first.info.state, first.info.vmm, first.info.node) == ("running", "qemu", "local")
        assert client.get("Build_1.x").info == client.get(first.id).info == first.info
        with pytest.raises(errors.AlreadyExistsError, match="Build_1"):
            client.create(name="Build_1.x")
        assert len(stack.sandbox_traces() - before) >= 6
    assert stack.sandbox_traces() == before
    for attempt in (lambda: client.get(first.id), lambda: first.run("true")):
        with pytest.raises(errors.NotFoundError):
            attempt()
    first.delete()
    with client.create(name="Build_1.x") as second:
        assert second.id != first.id


async def test_a_repeated_request_id_returns_the_same_sandbox(stack):
    async with stack.async_client() as client:
        options = {"request_id": str(uuid.uuid4()), "name": "once"}
        racing = await asyncio.gather(*(client.create(**options) for _ in range(5)))
        later = await client.create(**options)
        assert {(each.id, each.info.state) for each in (*racing, later)} == {(later.id, "running")}
        with pytest.raises(errors.InvalidArgumentError, match="other values"):
            await client.create(**options, vcpus=2)
        await later.delete()
        gone = await client.create(**options)
        assert (gone.id, gone.info.state) == (later.id, "deleted")


def test_a_repeated_delete_spares_a_new_sandbox_of_the_same_name(stack, rpc):
    stack.client.create(name="reused")
    request = pb.DeleteSandboxRequest(sandbox="reused", request_id="delete-reused")
    rpc("DeleteSandbox", request)
    with stack.client.create(name="reused") as successor:
        rpc("DeleteSandbox", request)
        assert successor.refresh().state == "running"


def test_a_repeated_run_starts_one_process_and_a_repeated_write_writes_once(rpc, sandbox):
    run = process_pb2.RunProcessRequest(
        sandbox=sandbox.id, shell="echo $$; cat", keep_stdin_open=True, request_id="run-once"
    )
    abandoned = rpc("RunProcess", run)
    names = {"sandbox": sandbox.id, "process": next(abandoned).start.process}
    abandoned.cancel()
    for data, offset in ((b"ab", 0), (b"ab", 0), (b"bc", 1), (b"", 3)):
        write = process_pb2.WriteProcessStdinRequest(
            **names, data=data, offset=offset, close=not data
        )
        rpc("WriteProcessStdin", write)
    start, *events, exit = rpc("RunProcess", run)
    assert b"".join(event.stdout for event in events) == b"%d\nabc" % start.start.pid
    tail = rpc("AttachProcess", process_pb2.AttachProcessRequest(**names, offset=exit.offset - 2))
    assert b"".join(event.stdout for event in tail) == b"bc"


def test_lists_filter_by_label_and_page_without_repeats(stack, rpc):
    hostile = "'); DROP TABLE sandboxes; -- \"é"
    made = [stack.client.create(labels={"suite": hostile, "odd": f"{n % 2}"}) for n in range(5)]
    newest_first = [sandbox.id for sandbox in reversed(made)]
    both = stack.client.list(labels={"suite": hostile, "odd": "1"})
    assert [sandbox.id for sandbox in both] == newest_first[1::2]
    request, pages = pb.ListSandboxesRequest(labels={"suite": hostile}, page_size=2), []
    while not pages or request.page_token:
        page = rpc("ListSandboxes", request)
        pages.append([sandbox.id for sandbox in page.sandboxes])
        request.page_token = page.next_page_token
        # Even the sandbox that the token names may go between two pages.
        for id in pages[-1]:
            stack.client.get(id).delete()
    assert pages == [newest_first[:2], newest_first[2:4], newest_first[4:]]


@pytest.mark.parametrize(
    ("options", "kind", "named"),
    [
        ({"template": "nope"}, errors.NotFoundError, "'nope' does not exist; choose from: base"),
        ({"vcpus": -1}, errors.InvalidArgumentError, "vcpus cannot be -1; choose from 1 to 32"),
        ({"memory_mib": 8}, errors.InvalidArgumentError, "memory_mib cannot be 8"),
        ({"memory_mib": 2**40}, errors.InvalidArgumentError, "memory_mib is not valid"),
        ({"disk_mib": 10}, errors.InvalidArgumentError, "disk_mib cannot be 10"),
        ({"memory_mib": 262_144}, errors.FailedPreconditionError, "no node can give memory_mib"),
        ({"name": "../x"}, errors.InvalidArgumentError, "name cannot be"),
        ({"name": "sbx-" + "a" * 20}, errors.InvalidArgumentError, "reads as an id"),
        ({"labels": {"a": "\0"}}, errors.InvalidArgumentError, "NUL"),
        ({"env": {"A": 1}}, errors.InvalidArgumentError, "env is not valid"),
    ],
)
def test_a_bad_create_is_refused_by_name_and_leaves_nothing(stack, options, kind, named):
    before = [sandbox.id for sandbox in stack.client.list()], stack.sandbox_traces()
    with pytest.raises(kind, match=named):
        stack.client.create(**options)
    assert ([sandbox.id for sandbox in stack.client.list()], stack.sandbox_traces()) == before


@pytest.mark.long
def test_a_new_shape_boots_once_and_is_restored_from_then_on(stack):
    built = []
    for disk_mib in (8192, 20_000):
        with stack.client.create(memory_mib=300, disk_mib=disk_mib) as sandbox:
            built.append("boot" in {span.name for span in stack.client.trace(sandbox.id).spans})
            size_mib = int(sandbox.run("df -m --output=size / | tail -1").stdout)
            assert 0.95 * disk_mib < size_mib <= disk_mib
    assert built == [True, False]


@pytest.mark.parametrize("method", PUBLIC_METHODS, ids=lambda method: method.name)
@pytest.mark.parametrize("key", [None, "skr_wrong"])
def test_every_method_needs_a_valid_key(stack, method, key):
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [("authorization", f"Bearer {key}")] if key else []
    request = GetMessageClass(method.input_type)().SerializeToString()
    with stack.channel() as channel, pytest.raises(grpc.RpcError) as error:
        list(channel.unary_stream(path)(request, metadata=metadata))
    assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
    trailers, info = dict(error.value.trailing_metadata()), error_details_pb2.ErrorInfo()
    status_pb2.Status.FromString(trailers.pop("grpc-status-details-bin")).details[0].Unpack(info)
    missing = "SIGNATURE_INVALID" if method.name == "RedeemSignature" else "API_KEY_MISSING"
    assert (info.domain, info.reason) == ("skerry", "API_KEY_INVALID" if key else missing)
    assert trailers == {}


def test_the_database_holds_only_the_keys_digest(stack):
    key, stored = stack.credentials[1], stack.sql("SELECT api_keys::text FROM api_keys")
    assert hashlib.sha256(key.encode()).hexdigest() in stored
    assert key.removeprefix("skr_") not in stored


def test_another_project_sees_none_of_this_one(stack, sandbox):
    key = Tenant(stack).key()
    with Client(stack.address, key) as other:
        assert other.list() == []
        for look in (other.get, other.trace):
            with pytest.raises(errors.NotFoundError):
                look(sandbox.id)
    request = process_pb2.RunProcessRequest(sandbox=sandbox.id, argv=["true"])
    with stack.channel() as channel:
        run = process_pb2_grpc.ProcessServiceStub(channel).RunProcess
        with pytest.raises(grpc.RpcError) as error:
            list(run(request, metadata=[("authorization", f"Bearer {key}")]))
    assert error.value.code() == grpc.StatusCode.NOT_FOUND


def test_health_and_reflection_need_no_key(stack):
    with stack.channel() as channel:
        reflection = ProtoReflectionDescriptorDatabase(channel)
        public = {method.containing_service.full_name for method in PUBLIC_METHODS}
        assert {name for name in reflection.get_services() if "skerry" in name} == public
        for name in ("", *public):
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name)
            )
            assert answer.status == answer.SERVING
        file = reflection.FindFileContainingSymbol("skerry.v1.ProcessService")
        assert file.service[0].method[0].name == "RunProcess"
