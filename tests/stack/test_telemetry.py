import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb

from skerry.v1 import sandbox_pb2, sandbox_pb2_grpc
from tests.support import world

PHASES = {
    "authenticate": "api",
    "record": "api",
    "place": "controller",
    "network": "vm",
    "disk": "vm",
    "vmm_start": "dataplane",
    "restore": "dataplane",
    "wake": "dataplane",
}
SERVICES = {"api", "controller", "vm", "network", "volume", "template", "dataplane", "gateway"}
TRACE_ID, CALLER_SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextmanager
def grpc_collector():
    received, address = [], world.free_address()
    export = grpc.unary_unary_rpc_method_handler(lambda body, _: received.append(body) or b"")
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(service, {"Export": export})
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    server.add_insecure_port(address)
    server.start()
    try:
        yield f"http://{address}", received
    finally:
        server.stop(0)


@contextmanager
def http_collector():
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path == "/v1/metrics" else 404)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def test_with_no_collector_a_create_is_still_one_whole_trace(stack):
    with stack.client.create(name="traced") as sandbox:
        drawing = stack.ok("trace", "traced")
    spans = stack.client.trace(sandbox.id).spans
    assert {span.name: span.service for span in spans if span.name in PHASES} == PHASES
    assert {span.service for span in spans} == SERVICES
    ids = {span.span_id for span in spans}
    (root,) = (span for span in spans if span.parent_span_id not in ids)
    assert root.name == "skerry.v1.SandboxService/CreateSandbox"
    rows = {line.split()[0]: line for line in drawing.splitlines()}
    assert all(" ms  " in rows[phase] for phase in PHASES)
    assert rows["vmm_start"].index("█") < rows["wake"].index("█")


def test_the_standard_variables_export_traces_and_the_histogram(new_stack):
    stack = new_stack()
    with grpc_collector() as (traces_url, traces), http_collector() as (url, metrics):
        stack.env |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": traces_url,
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
        }
        stack.ok("up", "--detach")
        metadata = (*stack.metadata, ("traceparent", f"00-{TRACE_ID}-{CALLER_SPAN_ID}-01"))
        with stack.channel() as channel:
            create = sandbox_pb2_grpc.SandboxServiceStub(channel).CreateSandbox
            id = create(sandbox_pb2.CreateSandboxRequest(), metadata=metadata).id
        stored = stack.client.trace(id)
        stack.ok("down")

    exported = {
        (span.span_id.hex(), span.parent_span_id.hex(), span.name, service)
        for body in traces
        for batch in trace_pb.ExportTraceServiceRequest.FromString(body).resource_spans
        for service in [
            a.value.string_value for a in batch.resource.attributes if a.key == "service.name"
        ]
        for scope in batch.scope_spans
        for span in scope.spans
        if span.trace_id.hex() == TRACE_ID
    }
    assert exported == {
        (span.span_id, span.parent_span_id, span.name, f"skerry-{span.service}")
        for span in stored.spans
    }
    assert CALLER_SPAN_ID in {span.parent_span_id for span in stored.spans}
    (point,) = (
        point
        for body in metrics[-1:]
        for batch in metrics_pb.ExportMetricsServiceRequest.FromString(body).resource_metrics
        for scope in batch.scope_metrics
        for metric in scope.metrics
        if metric.name == "skerry.sandbox.create.duration"
        for point in metric.histogram.data_points
    )
    root = max(stored.spans, key=lambda span: span.end_time.ToNanoseconds())
    seconds = (root.end_time.ToNanoseconds() - root.start_time.ToNanoseconds()) / 1e9
    assert point.count == 1
    assert 0 < point.sum <= seconds
