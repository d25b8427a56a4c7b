import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from skerry_stack.child import Child

FIRST, SECOND = "sbx-" + "a" * 20, "sbx-" + "b" * 20
TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
AWKWARD = 'one\n{"level": "critical"}\r\x1b[2J\u2028\udcff é %s'
SERVICE = f"""
import asyncio, logging, threading, warnings
import grpc
from skerry.errors import NotFoundError
from skerry.internal.v1.dataplane_pb2 import DeleteMachineRequest as Request
from skerry_common import calling, serving
from tests.support.world import free_address

log = logging.getLogger("test")

async def method(request, context):
    log.warning("%s", {AWKWARD!a})
    log.info("and %s too", "{SECOND}", extra=dict(node="far"))
    raise NotFoundError("it is gone", "GONE") if request.cause else KeyError("a bug")

async def main(service):
    address = free_address()
    methods = dict(Do=grpc.unary_unary_rpc_method_handler(method, Request.FromString))
    handlers = [grpc.method_handlers_generic_handler("Test", methods)]
    await service.listen_publicly(address, lambda s: s.add_generic_rpc_handlers(handlers), None)
    call = calling.dial(address).unary_unary("/Test/Do", Request.SerializeToString)
    parent = [("traceparent", "00-{TRACE_ID}-b7ad6b7169203331-00")]
    await call(Request(machine_id="{FIRST}", cause="foreseen"), metadata=parent).code()
    await call(Request(machine_id="a name")).code()
    warnings.warn("a warning")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    raise ValueError("the cause " + "\\U0001f600" * 100_000)

serving.run("test", main)
"""


@pytest.fixture(scope="module")
def log(pytestconfig, tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "test.log"
    with path.open("wb") as file:
        ended = subprocess.run(
            [sys.executable, "-c", SERVICE], cwd=pytestconfig.rootpath, stderr=file
        )
    assert ended.returncode == 1
    return path


@pytest.fixture(scope="module")
def lines(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def last_line(log):
    return Child(None, [], {}, log, None, None, 0).last_line()


def test_a_calls_lines_name_its_trace_and_sandbox_and_keep_their_text(lines):
    said, other, failure = lines[:3]
    assert (said["message"], said["level"], said["service"]) == (AWKWARD, "warning", "test")
    assert datetime.now(UTC) - datetime.fromisoformat(said["time"]) < timedelta(minutes=30)
    assert failure["message"] == "Test/Do: GONE: it is gone"
    assert {(each["trace_id"], each["span_id"]) for each in lines[:3]} == {
        (TRACE_ID, said["span_id"])
    }
    assert [each["sandbox"] for each in lines[:3]] == [FIRST, SECOND, FIRST]
    assert (other["node"], "node" in said) == ("far", False)
    assert lines[3]["trace_id"] != TRACE_ID
    assert "sandbox" not in lines[3]
    assert not {"trace_id", "sandbox"} & set(lines[-1])


def test_what_python_would_print_by_itself_is_a_line_too(lines):
    assert sum("UserWarning: a warning" in each["message"] for each in lines) == 1
    tracebacks = [each["exception"] for each in lines if "exception" in each]
    assert [text.splitlines()[-1].partition(":")[0] for text in tracebacks[:2]] == [
        "KeyError",
        "ZeroDivisionError",
    ]
    assert [text.split()[0] for text in tracebacks] == ["Traceback"] * 3


def test_the_operator_is_shown_the_last_words_however_long_they_are(log):
    assert last_line(log).startswith("ValueError: the cause \U0001f600")


@pytest.mark.parametrize("line", ["FATAL: no such role", "{", "[1]", "7", '{"other": 1}'])
def test_another_programs_last_line_is_shown_as_it_is(tmp_path, line):
    (tmp_path / "log").write_text(f"earlier\n{line}\n")
    assert last_line(tmp_path / "log") == line
