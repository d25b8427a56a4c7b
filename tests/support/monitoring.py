"""Real Prometheus and Jaeger servers, and a receiver of OTLP, all on loopback."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx

from tests.support import languages, world
from tests.support.assets import ROOT
from tests.support.waiting import eventually

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = ROOT / "deploy/grafana/skerry.json"


class Prometheus:
    def __init__(self, client, needed):
        self._client = client
        self._all_up = f'min(up{{instance=~"{"|".join(needed)}"}}) == 1'

    def get(self, path, **parameters):
        answer = self._client.get(f"/api/v1/{path}", params=parameters).json()
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def values(self, query, by=None):
        """A list, or with `by` a dictionary whose keys are that label's values."""
        found = [(s["metric"].get(by), float(s["value"][1])) for s in self.series(query)]
        return dict(found) if by else [value for _, value in found]

    def series(self, query):
        """On a busy machine a scrape can time out, and its series are then gone until the next."""

        def ask():
            now = time.time()
            answer = self.get("query", query=query, time=now)
            return self.get("query", query=self._all_up, time=now)["result"] and answer

        return eventually(ask)["result"]


class Jaeger:
    def __init__(self, client, zipkin_url):
        self._client = client
        self.zipkin_url = zipkin_url

    def spans(self, trace_id):
        """Each one's id, parent, name and service."""
        return {
            (
                span["spanID"],
                *(reference["spanID"] for reference in span["references"]),
                span["operationName"],
                trace["processes"][span["processID"]]["serviceName"],
            )
            for trace in self._client.get(f"/api/traces/{trace_id}").json()["data"] or ()
            for span in trace["spans"]
        }


@contextmanager
def run_prometheus(folder, needed, others):
    targets = [*needed, *others]
    address, config = world.free_address(), folder / "prometheus.json"
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "2s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "any", "static_configs": [{"targets": targets}]}],
    }
    config.write_text(json.dumps(settings))
    argv = [
        *(languages.prometheus() / "prometheus", f"--config.file={config}"),
        *(f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"),
    ]
    with _server(argv, folder, f"http://{address}", "/-/ready") as client:
        yield Prometheus(client, needed)


@contextmanager
def run_jaeger(folder):
    listeners = (
        *("admin.http.", "http-server.", "query.http-server.", "query.grpc-server."),
        *("collector.zipkin.", "collector.grpc-server.", "collector.http-server."),
        *(f"processor.{kind}.server-" for kind in ("jaeger-binary", "jaeger-compact")),
        "processor.zipkin-compact.server-",
    )
    at = {name: world.free_address() for name in listeners}
    argv = [languages.jaeger(), *(f"--{name}host-port={each}" for name, each in at.items())]
    with _server(argv, folder, f"http://{at['query.http-server.']}", "/api/services") as client:
        yield Jaeger(client, f"http://{at['collector.zipkin.']}/api/v2/spans")


@contextmanager
def _server(argv, folder, url, ready_path):
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(argv, stdout=log, stderr=log) as server,
        httpx.Client(base_url=url, timeout=60) as client,
    ):

        def is_ready():
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                return client.get(ready_path).is_success

        try:
            eventually(is_ready)
            yield client
        finally:
            server.kill()


@contextmanager
def receive_traces_by_grpc():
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
def receive_metrics_by_http():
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
