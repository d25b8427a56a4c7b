import grpc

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
