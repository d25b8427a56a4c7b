"""The built-in `code-interpreter-v1` template, through E2B's SDKs for it."""

import base64
import re

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox

from tests.support import e2b_hosts
from tests.support.manual import Reader, example

NAME = "code-interpreter-v1"

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def progress(stack, e2b_env, python_index):
    """What creates were told while the template was being built."""
    said = []
    while True:
        try:
            Sandbox.create(request_timeout=600).kill()
            break
        except e2b.ServiceBusyException as error:
            said.append(str(error))
    yield said
    stack.forget_builds()


@pytest.fixture(scope="module")
def box(progress):
    with Sandbox.create(envs={"FROM_SANDBOX": "kept"}, timeout=3600) as box:
        yield box


def test_it_was_built_on_first_use(stack, progress):
    assert stack.client.templates.get(NAME).memory_mib == 1024
    for message in progress:
        assert re.search(rf"is at (\[\d|Starting).*`skerry template logs {NAME}`", message)


def test_building_it_ahead_gives_the_same_template(stack, progress, tmp_path):
    printed = Reader(tmp_path, stack.env).runs(example("e2b.md", "--builtin").text)
    assert stack.client.templates.get(NAME).id in printed
    assert stack.client.templates.get(NAME).memory_mib == 1024


def test_state_lasts_between_calls_and_through_an_error(box):
    first = box.run_code("import sys; x = 41; print('out'); print('err', file=sys.stderr)")
    assert ("".join(first.logs.stdout), "".join(first.logs.stderr)) == ("out\n", "err\n")
    error = box.run_code("x / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback
    last = box.run_code("x + 1")
    assert (last.text, last.execution_count) == ("42", first.execution_count + 2)
    assert box.run_code("{'a': [1]}").results[0].json == {"a": [1]}


def test_variables_are_the_sandboxs_and_then_one_calls(box):
    code = "import os; [os.getenv(name) for name in ('FROM_SANDBOX', 'ONCE')]"
    envs = {"FROM_SANDBOX": "hidden", "ONCE": "'\n"}
    assert box.run_code(code, envs=envs).results[0].json == ["hidden", "'\n"]
    assert box.run_code(code).results[0].json == ["kept", None]


def test_a_table_and_a_chart_come_in_rich_forms(box):
    (table,) = box.run_code("import pandas; pandas.DataFrame({'a': [1, None], 'b': 'x'})").results
    assert (table.data, "<table" in table.html) == ({"a": [1, None], "b": ["x", "x"]}, True)
    code = "import matplotlib.pyplot as plt; plt.plot([1, 3]); plt.title('Up'); plt.show()"
    (chart,) = box.run_code(code).results
    assert base64.b64decode(chart.png).startswith(b"\x89PNG")
    assert (chart.chart.type, chart.chart.title) == ("line", "Up")


def test_code_that_times_out_is_interrupted(box):
    with pytest.raises(e2b.TimeoutException):
        box.run_code("y = 1; import time; time.sleep(10000)", timeout=5)
    assert box.run_code("y").text == "1"


def test_a_context_has_its_own_state_folder_and_language(box):
    context = box.create_code_context(cwd="/tmp", language="ts", request_timeout=600)
    assert context.id in [each.id for each in box.list_code_contexts()]
    box.run_code("const n: number = 6", context=context)
    assert box.run_code("`${n * 7} ${Deno.cwd()}`", context=context).text == "42 /tmp"
    counted = box.run_code("for (let i = 0; i < 200; i++) console.log(i); n", context=context)
    assert ("".join(counted.logs.stdout).split(), counted.text) == ([*map(str, range(200))], "6")
    box.restart_code_context(context)
    assert box.run_code("n", context=context).error.name == "ReferenceError"
    assert "died" in box.run_code("Deno.kill(Deno.pid, 'SIGKILL')", context=context).error.value
    assert box.run_code("Deno.env.get('FROM_SANDBOX')", context=context).text == "kept"
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)
    with pytest.raises(e2b.SandboxException, match="does not support the language 'java'"):
        box.run_code("1", language="java")


def test_bash_keeps_its_state_too(box):
    box.run_code("n=6", language="bash", request_timeout=600)
    said = box.run_code("echo $((n * 7)) $FROM_SANDBOX", language="bash").logs.stdout
    assert "".join(said).split() == ["42", "kept"]


def test_only_its_own_token_runs_code_and_no_two_draw_the_same_numbers(stack, box):
    code = "import random, numpy; [random.random(), numpy.random.random()]"
    with Sandbox.create() as other:
        ours, theirs = (each.run_code(code).results[0].json for each in (box, other))
        assert not set(ours) & set(theirs)
        for port, token, status in (
            (49999, "", 403),
            (49999, other._envd_access_token, 403),
            (49998, "", 404),
        ):
            headers = {"Host": box.get_host(port), "X-Access-Token": token}
            reply = httpx.post(f"http://{stack.e2b_address}/execute", json={}, headers=headers)
            assert reply.status_code == status


def test_the_baseline_sdk_reaches_it_over_tls(progress, e2b_baseline, internet, tmp_path):
    e2b_hosts.run_baseline("interpreter", e2b_baseline, internet, tmp_path)
