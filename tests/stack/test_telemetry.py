"""One stack with warm pools, watched by a real Prometheus and a real Jaeger."""

import json
import math
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb

from skerry import errors, limits
from skerry.v1 import sandbox_pb2, sandbox_pb2_grpc
from skerry_common.layout import Layout
from skerry_common.settings import SERVICES
from tests.support import assets, e2b_hosts, languages, monitoring, world
from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.web import Web

pytestmark = pytest.mark.long

PHASES = {
    "authenticate": "api",
    "audit": "api",
    "record": "api",
    "place": "controller",
    "network": "vm",
    "disk": "vm",
    "vmm_start": "dataplane",
    "restore": "dataplane",
    "wake": "dataplane",
}
IN_A_CREATE = {"api", "controller", "vm", "network", "volume", "template", "dataplane", "gateway"}
CALLER_SPAN_ID = "b7ad6b7169203331"
# The sealed world is this process's own, and the kernel hands out no port so low.
TARGETS = {name: f"127.0.0.1:{7430 + offset}" for offset, name in enumerate(SERVICES)}
STANDBY = "127.0.0.1:7441"
SECRET = "a-value-that-no-metric-has"


@pytest.fixture(scope="module")
def jaeger(tmp_path_factory):
    with monitoring.run_jaeger(tmp_path_factory.mktemp("jaeger")) as jaeger:
        yield jaeger


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    with monitoring.run_prometheus(folder, TARGETS.values(), [STANDBY]) as prometheus:
        yield prometheus


@pytest.fixture(scope="module")
def otlp():
    with (
        monitoring.receive_traces_by_grpc() as (traces_url, traces),
        monitoring.receive_metrics_by_http() as (url, metrics),
    ):
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": traces_url,
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
        }
        yield SimpleNamespace(variables=variables, traces=traces, metrics=metrics)


@pytest.fixture(scope="module")
def watched(tmp_path_factory, internet, jaeger, prometheus, otlp):
    stack = Stack(
        tmp_path_factory.mktemp("watched"),
        internet=internet,
        metrics_listen=TARGETS["api"],
        controller_listen=world.free_address(),
        node_memory_mib=4096,
        warm_slots="",
        **e2b_hosts.settings(internet, tmp_path_factory.mktemp("tls")),
    )
    stack.env |= otlp.variables | {
        # This Jaeger is older than its support for OTLP.
        "OTEL_TRACES_EXPORTER": "otlp,zipkin_json",
        "OTEL_EXPORTER_ZIPKIN_ENDPOINT": jaeger.zipkin_url,
        "OTEL_BSP_SCHEDULE_DELAY": "500",
    }
    with stack.running():
        yield stack


@pytest.fixture(scope="module")
def day(watched, prometheus):
    """Two hits, two misses, and some of everything else. One sandbox of each kind stays."""
    client = watched.client
    client.secrets.set("token", SECRET, hosts="api.test")
    eventually(lambda: len(prometheus.values("skerry_service_ready == 1")) == len(SERVICES))
    eventually(lambda: prometheus.values("skerry_node_warm_slots") == [2])

    def create(count):
        hit = client.create(name=f"tenants-name-{count}", allow=["api.test"], secrets=["token"])
        miss = client.create(disk_mib=limits.DEFAULT_DISK_MIB + count)
        with pytest.raises(errors.NotFoundError):
            client.get("tenants-mistake")
        # A rate needs a series to have been seen before it rises.
        made = "sum(skerry_sandbox_create_duration_seconds_count)"
        missed = 'skerry_calls_total{rpc_method=~".*/GetSandbox", rpc_status="NOT_FOUND"}'
        eventually(lambda: prometheus.values(f"{made} + sum({missed})") == [3 * count])
        return hit, miss

    for sandbox in create(1):
        sandbox.delete()
    hit, miss = create(2)
    fetch = "curl -s -o /dev/null -w '%{http_code} ' https://api.test/ http://guests-host.test/"
    assert hit.run(f"{fetch} -o /dev/null").stdout == "200 403 "
    with pytest.raises(errors.ResourceExhaustedError):
        client.create(memory_mib=4096)
    miss.pause()
    eventually(lambda: prometheus.values('skerry_sandboxes{skerry_state="paused"}'))
    eventually(lambda: prometheus.values("sum(skerry_sandbox_creates_total)") == [5])
    denied = 'skerry_egress_decisions_total{skerry_decision="deny", skerry_protocol="http"} > 0'
    eventually(lambda: prometheus.values(denied))
    return SimpleNamespace(hit=hit, miss=miss)


def test_with_no_collector_a_create_is_still_one_whole_trace(stack):
    with stack.client.create(name="traced") as sandbox:
        drawing = stack.ok("trace", "traced")
    spans = stack.client.trace(sandbox.id).spans
    assert {span.name: span.service for span in spans if span.name in PHASES} == PHASES
    assert {span.service for span in spans} == IN_A_CREATE
    ids = {span.span_id for span in spans}
    (root,) = (span for span in spans if span.parent_span_id not in ids)
    assert root.name == "skerry.v1.SandboxService/CreateSandbox"
    assert {span["span_id"] for span in stack.json("trace", sandbox.id)["spans"]} == ids
    rows = {line.split()[0]: line for line in drawing.splitlines()}
    assert all(" ms  " in rows[phase] for phase in PHASES)
    assert rows["vmm_start"].index("█") < rows["wake"].index("█")


@pytest.mark.usefixtures("prometheus")
def test_each_alert_fires_when_it_should_and_only_then():
    cases = monitoring.ALERTS.with_name("alerts.test.yml")
    promtool = languages.prometheus() / "promtool"
    tested = subprocess.run([promtool, "test", "rules", cases], capture_output=True, text=True)
    assert tested.returncode == 0, tested.stdout + tested.stderr
    for name in re.findall(r"alert: (\w+)", monitoring.ALERTS.read_text()):
        assert f"alertname: {name}}}" in cases.read_text(), "it is never shown silent"
        assert f"alertname: {name}\n" in cases.read_text(), "it is never shown firing"


def test_the_figures_are_what_happened(watched, prometheus, day):
    values = prometheus.values
    outcomes = values("skerry_sandbox_creates_total > 0", by="skerry_outcome")
    assert outcomes == {"warm": 2, "miss": 2, "no_capacity": 1}
    phases = values("skerry_sandbox_create_phase_duration_seconds_count", by="skerry_phase")
    in_all = dict.fromkeys(("authenticate", "audit", "record", "policy"), 4)
    assert phases.items() >= (dict.fromkeys((*PHASES, "template", "claim"), 2) | in_all).items()
    assert values("skerry_secret_uses_total > 0", by="skerry_outcome") == {"used": 1}
    for decision, protocol in (("allow", "https"), ("deny", "http")):
        query = f'skerry_egress_decisions_total{{skerry_decision="{decision}"}} > 0'
        assert values(query, by="skerry_protocol").get(protocol) == 1
    creates = 'skerry_calls_total{rpc_method="skerry.v1.SandboxService/CreateSandbox"}'
    assert values(creates, by="rpc_status") == {"OK": 4, "RESOURCE_EXHAUSTED": 1}

    states = values('skerry_sandboxes{skerry_node="local"}', by="skerry_state")
    assert states == {"running": 1, "paused": 1}
    node = values('{__name__=~"skerry_node_.*", skerry_node="local"}', by="__name__")
    node = {name.removeprefix("skerry_node_"): value for name, value in node.items()}
    assert (node["connected"], node["draining"], node["lost"]) == (1, 0, 0)
    assert node["memory_capacity_bytes"] == 4096 << 20
    assert node["memory_allocated_bytes"] == 2 * limits.DEFAULT_MEMORY_MIB << 20
    assert node["vcpus_allocated"] == 2 * limits.DEFAULT_VCPUS
    pool = os.statvfs(watched.layout.pool)
    assert (
        0
        < node["disk_used_bytes"]
        < node["disk_capacity_bytes"]
        == pool.f_blocks * pool.f_frsize >> 20 << 20
    )


def test_each_holder_says_how_long_its_certificates_last(watched, prometheus, day):
    ends, starts = "skerry_certificate_expiry_seconds", "skerry_certificate_start_seconds"
    held = {
        (s["metric"]["skerry_service"], s["metric"]["skerry_certificate"])
        for s in prometheus.series(ends)
    }
    assert held == {
        *((service, "internal") for service in ("api", "controller", "credential")),
        *(("credential", "internal_root"), ("e2b", "e2b_tls")),
        *(("gateway", "egress"), ("gateway", "egress_root")),
    }
    lives = prometheus.values(f'{ends}{{skerry_certificate=~"internal|egress"}} - {starts}')
    assert lives == pytest.approx([86_400] * 4, abs=5)
    assert max(prometheus.values(starts)) < time.time()
    file = Path(watched.env["SKERRY_E2B_TLS_CERTIFICATE"])
    end = x509.load_pem_x509_certificate(file.read_bytes()).not_valid_after_utc
    assert prometheus.values(f'{ends}{{skerry_certificate="e2b_tls"}}') == [end.timestamp()]


def test_every_query_of_the_dashboard_has_data(prometheus, day):
    dashboard = json.loads(monitoring.DASHBOARD.read_text())
    panels = [panel for panel in dashboard["panels"] if panel["type"] != "row"]
    assert len(panels) > 20
    for panel in panels:
        for target in panel["targets"]:
            query = re.sub(r"\$__(rate_interval|range)", "15m", target["expr"])
            series = prometheus.series(query.replace("$node", "local"))
            values = [float(each["value"][1]) for each in series]
            is_quiet = target["legendFormat"].lower() in ("draining", "lost", "spare vmm")
            assert values, (panel["title"], query)
            assert all(map(math.isfinite, values)), (panel["title"], series)
            assert any(values) != is_quiet, (panel["title"], series)
            named = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            assert all(named <= set(each["metric"]) for each in series), panel["title"]
    _, variable = dashboard["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == ["local"]


def test_every_alert_reads_series_that_exist_and_the_right_one_fires(prometheus, day):
    def rules():
        return [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]

    for rule in rules():
        prometheus.series(rule["query"])
        for selector in re.findall(r"skerry_\w+(?:{[^}]*})?", rule["query"]):
            if selector not in prometheus.get("labels"):
                # A sound stack has had no internal error.
                assert prometheus.series(selector.replace("INTERNAL", "OK")), rule["name"]

    def firing():
        return {rule["name"] for rule in rules() if rule["state"] == "firing"}

    eventually(lambda: firing() == {"SkerryOutOfCapacity"})
    assert {rule["health"] for rule in rules()} == {"ok"}


def test_metrics_are_as_documented_and_hold_nobodys_text(day):
    text = "".join(httpx.get(f"http://{each}/metrics").text for each in TARGETS.values())
    docs = (assets.ROOT / "docs/observability.md").read_text()
    described = set(re.findall(r"`(skerry_\w+)`", "".join(re.findall(r"^\|[^|]*", docs, re.M))))
    assert set(re.findall(r"^# TYPE (skerry_\w+)", text, re.M)) == described
    assert not re.findall(rf"{SECRET}|tenants-|guests-|api\.test|\"token\"|sbx-", text)


def test_a_standby_controller_is_ready_and_counts_nothing_again(watched, prometheus, day, tmp_path):
    variables = {
        "SKERRY_HOME": str(tmp_path),
        "SKERRY_DATABASE_URL": watched.database_url,
        "SKERRY_METRICS_LISTEN": "127.0.0.1:7440",
    }
    Layout(tmp_path).socket("standby").parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "skerry_services.controller"]
    with subprocess.Popen(argv, env=os.environ | variables) as standby:
        try:
            leaders = {TARGETS["controller"]: 1, STANDBY: 0}
            eventually(lambda: prometheus.values("skerry_controller_leader", "instance") == leaders)
            eventually(lambda: httpx.get(f"http://{STANDBY}/readyz").is_success)
            assert prometheus.values("sum(skerry_node_connected)") == [1]
            assert prometheus.values("sum(skerry_sandboxes)") == [2]
        finally:
            standby.kill()
            shutil.rmtree(Layout(tmp_path).runtime)


def by_grpc(stack, traceparent, disk_mib):
    request = sandbox_pb2.CreateSandboxRequest(sandbox={"disk_mib": disk_mib})
    with stack.channel() as channel:
        create = sandbox_pb2_grpc.SandboxServiceStub(channel).CreateSandbox
        return create(request, metadata=(*stack.metadata, ("traceparent", traceparent))).id


def by_http(stack, traceparent, disk_mib):
    body = {"diskMib": disk_mib}
    return Web(stack).ok("POST", "/v1/sandboxes", body, traceparent=traceparent)["id"]


@pytest.mark.parametrize(("create", "more_mib"), [(by_grpc, 3), (by_http, 4)])
def test_jaeger_has_a_create_whole_under_its_callers_span(
    watched, jaeger, otlp, day, create, more_mib
):
    trace_id = secrets.token_hex(16)
    id = create(watched, f"00-{trace_id}-{CALLER_SPAN_ID}-01", limits.DEFAULT_DISK_MIB + more_mib)
    stored = {
        (span.span_id, span.parent_span_id, span.name, f"skerry-{span.service}")
        for span in watched.client.trace(id).spans
    }
    watched.client.get(id).delete()
    eventually(lambda: jaeger.spans(trace_id) >= stored)

    spans = jaeger.spans(trace_id)
    assert {service for *_, service in spans} == {f"skerry-{name}" for name in IN_A_CREATE}
    assert {name for _, _, name, _ in spans} >= set(PHASES)
    ids = {id for id, *_ in spans}
    roots = [(parent, name) for _, parent, name, _ in spans if parent not in ids]
    assert roots == [(CALLER_SPAN_ID, "skerry.v1.SandboxService/CreateSandbox")]
    eventually(lambda: spans_in(otlp.traces, trace_id) == jaeger.spans(trace_id) == stored)


def spans_in(bodies, trace_id):
    return {
        (span.span_id.hex(), span.parent_span_id.hex(), span.name, attribute.value.string_value)
        for body in bodies
        for batch in trace_pb.ExportTraceServiceRequest.FromString(body).resource_spans
        for attribute in batch.resource.attributes
        if attribute.key == "service.name"
        for scope in batch.scope_spans
        for span in scope.spans
        if span.trace_id.hex() == trace_id
    }


def log_lines(stack, service):
    return map(json.loads, (stack.layout.logs / f"{service}.log").read_text().splitlines())


def test_a_failure_is_logged_under_its_trace_in_each_service_that_it_passed(watched, jaeger, day):
    trace_id = secrets.token_hex(16)
    parent = f"00-{trace_id}-{CALLER_SPAN_ID}-01"
    path = f"/v1/sandboxes/{day.hit.id}/processes/absent"
    assert Web(watched).refusal("GET", path, traceparent=parent)[1] == "PROCESS_NOT_FOUND"
    found = {
        line["service"]: line
        for service in SERVICES
        for line in log_lines(watched, service)
        if line.get("trace_id") == trace_id
    }
    assert set(found) == {"api", "dataplane"}
    assert (found["dataplane"]["sandbox"], found["dataplane"]["node"]) == (day.hit.id, "local")
    logged = {(line["span_id"], f"skerry-{service}") for service, line in found.items()}
    eventually(lambda: logged <= {(id, service) for id, *_, service in jaeger.spans(trace_id)})
    assert [
        line["node"] for line in log_lines(watched, "controller") if "joined" in line["message"]
    ] == ["local"]


def test_a_drain_shows_and_otlp_ends_with_the_same_figures(watched, prometheus, otlp, day):
    day.miss.delete()
    day.hit.delete()
    watched.ok("node", "drain", "local")
    eventually(lambda: prometheus.values("skerry_node_draining") == [1])
    assert prometheus.values("skerry_node_memory_allocated_bytes") == [0]
    assert prometheus.values("skerry_sandboxes") == []
    name = "skerry_sandbox_create_duration_seconds"
    made = int(watched.sql("SELECT count(*) FROM sandboxes"))
    eventually(lambda: prometheus.values(f"sum({name}_count)") == [made])
    scraped = [prometheus.values(f"sum({name}_{part})")[0] for part in ("count", "sum")]
    watched.ok("down")

    *_, points = (
        metric.histogram.data_points
        for body in otlp.metrics
        for batch in metrics_pb.ExportMetricsServiceRequest.FromString(body).resource_metrics
        for scope in batch.scope_metrics
        for metric in scope.metrics
        if metric.name == "skerry.sandbox.create.duration"
    )
    assert [sum(p.count for p in points), sum(p.sum for p in points)] == pytest.approx(scraped)
