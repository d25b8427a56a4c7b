import asyncio

import grpc
import pytest
from grpc._cython.cygrpc import ExecuteBatchError

from skerry_common import telemetry
from skerry_common.calling import call, dial
from skerry_common.interceptor import Interceptor


async def test_a_call_with_more_spans_than_its_trailers_hold_succeeds_with_the_last(tmp_path):
    async def store_a_large_snapshot(request, context):
        for _ in range(2000):
            with telemetry.span("skerry.internal.v1.ObjectService/PutObject"):
                pass
        return b"stored"

    methods = {"Store": grpc.unary_unary_rpc_method_handler(store_a_large_snapshot)}
    server = grpc.aio.server(interceptors=[Interceptor(None, returns_spans=True)])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    server.add_insecure_port(address := f"unix:{tmp_path}/s")
    await server.start()
    try:
        async with dial(address) as channel:
            with telemetry.collecting() as trace:
                assert await call(channel.unary_unary("/Test/Store"), b"", peer="it") == b"stored"
    finally:
        await server.stop(None)
    assert len(trace.spans) > 100
    assert trace.spans[-1].name == "Test/Store"


@pytest.mark.parametrize(("failure", "is_logged"), [(ExecuteBatchError, False), (KeyError, True)])
async def test_a_status_that_reaches_no_caller_is_not_logged(tmp_path, caplog, failure, is_logged):
    """That race is too rare to stage, so gRPC is handed the error that it would raise itself."""
    calls = asyncio.Queue()

    async def fail(request, context):
        calls.put_nowait(asyncio.current_task())
        raise failure

    methods = {"Fail": grpc.unary_unary_rpc_method_handler(fail)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    server.add_insecure_port(address := f"unix:{tmp_path}/s")
    await server.start()
    try:
        async with dial(address) as channel:
            pending = channel.unary_unary("/Test/Fail")(b"")
            await asyncio.wait([await calls.get()])
            pending.cancel()
    finally:
        await server.stop(None)
    assert (failure.__name__ in caplog.text) == is_logged
