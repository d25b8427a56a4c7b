import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from skerry import Trace, cli
from skerry.cli.stack import Measure
from skerry.errors import InvalidArgumentError, ResourceExhaustedError
from skerry.v1 import trace_pb2
from skerry_common.settings import Settings
from skerry_stack.bench import hit_rate, host, latency, plot, report, run, spans, stacks, usage
from skerry_stack.bench.results import Figure, Phase, Timing
from skerry_stack.bench.sides import Create
from skerry_stack.bench.trial import together, uninterrupted


def trace_of(*rows):
    """Each row is a span's name, its parent's, and its start and end in milliseconds."""
    trace = trace_pb2.Trace()
    for name, parent, start_ms, end_ms in rows:
        span = trace.spans.add(span_id=name, parent_span_id=parent, name=name, service="vm")
        span.start_time.FromMilliseconds(1_000_000 + start_ms)
        span.end_time.FromMilliseconds(1_000_000 + end_ms)
    return Trace.from_message(trace)


HIT = trace_of(("wake", "claim", 10, 50), ("claim", "create", 5, 55), ("create", "", 0, 60))
MISS = trace_of(("create", "", 0, 500), ("restore", "create", 9, 400), ("wake", "create", 400, 480))


def test_a_percentile_is_a_time_that_was_seen():
    hundred, three = Timing("", range(100, 0, -1)), Timing("", [5, 1, 3])
    assert (hundred.p50, hundred.percentile(90), hundred.percentile(99)) == (50.5, 90, 99)
    assert (three.p50, three.percentile(90), three.percentile(99)) == (3, 5, 5)


def test_a_target_is_met_up_to_its_limit():
    assert [Figure("", value, at_most=0).is_met for value in (0, 1)] == [True, False]
    assert Figure("", 1).is_met is None


def test_the_services_share_is_what_the_vmm_and_the_guest_leave():
    assert (spans.is_hit(HIT), spans.wake_ms(HIT), spans.services_ms(HIT)) == (True, 40, 20)
    assert (spans.is_hit(MISS), spans.wake_ms(MISS), spans.services_ms(MISS)) == (False, 80, 29)


def test_a_claim_that_fell_back_to_a_restore_is_no_hit():
    spans_of_both = ("claim", "create", 1, 2), ("restore", "create", 2, 9), ("create", "", 0, 9)
    assert not spans.is_hit(trace_of(*spans_of_both))


def test_time_is_not_taken_off_the_services_twice_or_from_outside_the_call():
    trace = trace_of(
        ("create", "the caller's", 0, 100),
        ("wake", "create", 10, 50),
        ("resume", "wake", 20, 30),
        ("restore", "create", 40, 60),
        ("vmm_start", "create", 90, 150),
    )
    assert spans.services_ms(trace) == 40


def test_phases_are_the_medians_of_the_usual_spans_in_order():
    def create(wake_ms, *more):
        return trace_of(
            ("reply", "create", 90, 95),
            ("wake", "claim", 10, 10 + wake_ms),
            ("claim", "create", 5, 80),
            ("create", "", 0, 100),
            *more,
        )

    assert spans.phases([create(10), create(60, ("fetch", "create", 1, 2)), create(20)]) == [
        Phase("create", "vm", 0, 0, 100),
        Phase("claim", "vm", 1, 5, 75),
        Phase("wake", "vm", 2, 10, 20),
        Phase("reply", "vm", 1, 90, 5),
    ]


def test_the_report_says_which_targets_are_missed(capsys):
    result = latency.summarise([500], [Create(62, 100, HIT)], [Create(502, 600, MISS)])
    report.print_result("latency", result)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "First output, pool hit 100 ms 100 ms 100 ms 1" in lines
    assert "Pool hit, beside a bare restore 0.20 At most 0.3 met" in lines
    assert "Pool miss, beside a bare restore 1.20 At most 1.1 MISSED" in lines
    assert "Create call without the wake, pool hit, p50 22.0 ms At most 30 ms met" in lines
    assert "· · wake vm 10.0 ms 40.0 ms" in lines
    figures = json.loads(json.dumps(report.as_json(result)))["figures"]
    assert [figure["is_met"] for figure in figures[:2]] == [True, False]


def test_arrivals_are_uneven_repeatable_and_at_the_stated_rate():
    times = hit_rate.arrival_seconds(60, 2)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times == hit_rate.arrival_seconds(60, 2)
    assert times[-1] == pytest.approx(30)
    assert 0 < min(gaps) < 0.1 < 1 < max(gaps)


@pytest.mark.parametrize("samples_ms", [[100], [0.4, 3, 90_000]])
def test_the_plot_is_svg_with_a_name_for_each_line(samples_ms):
    timings = [Timing(name, samples_ms) for name in ("a", "b", "c")]
    svg = ElementTree.fromstring(plot.draw(timings, "Title", "2 x <AT&T>"))
    texts = [each.text.partition(":")[0] for each in svg.findall("{*}text")]
    assert {"a", "b", "c", "2 x <AT&T>"} <= set(texts)


def test_the_plots_axis_encloses_the_samples():
    assert plot.ticks(60, 900) == [50, 100, 200, 500, 1000]
    assert plot.ticks(100, 100) == [50, 100, 200]


def test_a_stack_of_its_own_gets_the_users_vmm_and_none_of_the_users_data(tmp_path):
    users = Settings.model_construct(
        home=tmp_path,
        vmm="qemu",
        database_url="postgresql://theirs",
        object_store_url="s3://theirs",
    )
    present = dict.fromkeys(("skerry_database_url", "SKERRY_CONFIG", "OTEL_SERVICE_NAME"), "theirs")
    found = stacks.environment(users, {"PATH": "/bin", **present}, home="/own", warm_slots=0)
    assert not [value for value in found.values() if "theirs" in value]
    assert found.items() >= {
        ("PATH", "/bin"),
        ("SKERRY_VMM", "qemu"),
        ("SKERRY_CACHE_DIR", str(tmp_path / "cache")),
        ("SKERRY_HOME", "/own"),
        ("SKERRY_WARM_SLOTS", "0"),
    }


def test_a_reserved_port_can_be_listened_on():
    with stacks.reserved_address() as address:
        socket.create_server(("127.0.0.1", int(address.partition(":")[2]))).close()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's folders are ever removed")
def test_a_killed_runs_home_is_removed_and_a_live_runs_is_not(tmp_path):
    users = Settings.model_construct(home=tmp_path)
    for name in ("skerry-bench-killed", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "uid-base").touch()
    (tmp_path / "skerry-bench-link").symlink_to("other")
    with stacks.temporary_home(users) as live:
        stacks.remove_abandoned(users)
        assert live.home.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "skerry-bench-link"]


def test_usage_is_read_from_another_process_and_not_from_one_that_has_gone():
    program = "held = b'x' * (64 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        child.stdout.readline()
        assert usage.cpu_seconds([child.pid])[child.pid] > 0
        assert 64 < usage.memory_mib([child.pid], "Pss_Anon") < 128
        child.communicate(b"\n")
    assert (usage.cpu_seconds([child.pid]), usage.memory_mib([child.pid], "Pss_Anon")) == ({}, 0)


async def test_a_failure_is_raised_only_once_the_threads_beside_it_have_ended():
    begun, may_end, ended = threading.Event(), threading.Event(), threading.Event()

    def start_a_stack():
        begun.set()
        may_end.wait()
        ended.set()

    async def fail():
        await asyncio.to_thread(begun.wait)
        asyncio.get_running_loop().call_later(0.05, may_end.set)
        raise InvalidArgumentError("no")

    with pytest.raises(InvalidArgumentError):
        await together(uninterrupted(asyncio.to_thread(start_a_stack)), fail())
    assert ended.is_set()


def test_a_measure_that_would_not_fit_in_memory_is_refused():
    with pytest.raises(ResourceExhaustedError, match=r"measuring idle needs \d+ MiB.*--only"):
        host.check_memory("idle", vms=10**9)


def test_the_command_offers_every_measure():
    assert list(Measure) == list(run.MEASURES)


@pytest.mark.parametrize("option", ["--only=speed", "--rounds=0", "--rate=0", "--rate=nan"])
def test_a_mistaken_option_is_refused(option):
    assert CliRunner().invoke(cli.app, ["bench", option]).exit_code == 2


def test_a_plot_that_could_not_be_made_is_refused_before_anything_is_measured(tmp_path):
    for only, svg in ((["idle"], tmp_path / "a.svg"), ([], tmp_path / "no/a.svg"), ([], tmp_path)):
        with pytest.raises(InvalidArgumentError, match="--plot"):
            run.bench(only, 1, 1, svg, as_json=False)
