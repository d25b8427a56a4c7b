import json
import os
import random
import signal
import subprocess
import sys

import pytest

from tests.support import assets, world


def test_run_prints_the_answer_and_leaves_nothing(stack):
    before = stack.ok("ls", "-q"), stack.sandbox_traces()
    result = stack.skerry("run", "--", "python3", "-c", "print(6*7)")
    assert (result.returncode, result.stdout, result.stderr) == (0, b"42\n", b"")
    assert (stack.ok("ls", "-q"), stack.sandbox_traces()) == before


def test_exec_passes_on_bytes_and_the_status(stack, sandbox):
    data = random.Random(2).randbytes(3 << 20)
    result = stack.skerry("exec", sandbox.id, "-s", "--", "cat; echo oops >&2; exit 7", stdin=data)
    assert (result.returncode, result.stdout == data, result.stderr) == (7, True, b"oops\n")


def test_a_day_with_create_ls_get_exec_and_rm(stack):
    options = ("--name", "web", "--env", "A=1", "-e", "PASSED", "--label", "team=\x1b[31mred")
    id = stack.ok("create", *options, env={"PASSED": "on"}).removesuffix("\n")
    assert stack.json("get", "web")["id"] == id
    assert stack.ok("ls", "-q", "-l", "team=\x1b[31mred") == f"{id}\n"
    assert stack.ok("ls").splitlines()[1].split()[:3] == [id, "web", "running"]
    described = stack.ok("get", id)
    assert "not a security boundary" in described
    assert "\x1b" not in described
    line = "echo $A $PASSED $B $USER $PWD"
    output = stack.ok("exec", "web", "-u", "user", "-w", "/tmp", "-e", "B=2", "-s", "--", line)
    assert output == "1 on 2 user /tmp\n"
    assert "'missing' does not exist" in stack.complaint("rm", "missing", "web")
    assert id not in [each["id"] for each in stack.json("ls")]


def test_an_interrupt_reaches_the_command_and_the_sandbox_is_deleted(stack):
    before = stack.sandbox_traces()
    with stack.spawn("run", "-s", "--", "trap 'echo bye; exit 9' INT; echo hi; read -r") as cli:
        assert cli.stdout.readline() == b"hi\n"
        cli.send_signal(signal.SIGINT)
        assert (cli.stdout.read(), cli.wait(), cli.stderr.read()) == (b"bye\n", 9, b"")
    assert stack.sandbox_traces() == before


def test_a_closed_pipe_ends_the_command_quietly(stack):
    before = stack.sandbox_traces()
    with stack.spawn("run", "--", "yes") as cli:
        assert cli.stdout.readline() == b"y\n"
        cli.stdout.close()
        assert (cli.wait(), cli.stderr.read()) == (141, b"")
    assert stack.sandbox_traces() == before


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        ("run --template nope -- true", 125, "choose from: base"),
        ("run -- no-such-program", 127, "install it or give its full path"),
        ("run -- /etc/passwd", 126, "check its mode"),
        ("run --cwd /nowhere -- true", 125, "create it or name another"),
        ("run --timeout 0.5 -- sleep 600", 124, "timeout of 0.5 s"),
        ("run --timeout soon -- true", 125, "give a time like 30s"),
        ("create --memory 1T", 1, "choose from 256 to 262144"),
        ("create --memory lots", 1, "give a size like 512M"),
        ("create --vcpus 0", 1, "give 1 or more"),
        ("create --label plain", 1, "give KEY=VALUE"),
        ("exec ghost -- true", 125, "`skerry ls`"),
        ("trace ghost", 1, "`skerry ls`"),
    ],
)
def test_bad_input_gets_one_line_with_the_remedy(stack, arguments, status, named):
    before = stack.sandbox_traces()
    assert named in stack.complaint(*arguments.split(), status=status)
    assert stack.sandbox_traces() == before


def test_a_wrong_key_and_a_stack_that_is_not_running(stack, tmp_path):
    assert "SKERRY_API_KEY" in stack.complaint("ls", env={"SKERRY_API_KEY": "skr_wrong"})
    assert "skerry up" in stack.complaint("ls", env={"SKERRY_HOME": str(tmp_path)})
    elsewhere = {"SKERRY_URL": world.free_address(), "SKERRY_API_KEY": "any"}
    assert "skerry up" in stack.complaint("run", "true", env=elsewhere, status=125)
    assert "no API key" in stack.complaint("ls", env={"SKERRY_URL": world.free_address()})


def test_env_is_all_that_a_client_needs(stack, sandbox):
    line = f'eval "$({stack.command[0]} env)"; SKERRY_HOME=/nowhere {stack.command[0]} ls -q'
    listed = subprocess.run(["sh", "-c", line], env=os.environ | stack.env, capture_output=True)
    assert sandbox.id in listed.stdout.decode()


def test_status_names_every_service_and_the_vmm(stack):
    status = stack.json("status")
    pids = {service["name"]: service["pid"] for service in status["services"]}
    control = {"postgres", "api", "e2b", "controller", "credential"}
    node = {"vm", "network", "volume", "template", "dataplane", "gateway"}
    assert (status["ok"], set(pids), len(set(pids.values()))) == (True, control | node, 11)
    assert "qemu (emulated" in stack.ok("status")


def test_the_client_commands_load_no_server_code(stack):
    script = (
        "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))));"
        "from skerry.cli import main; sys.argv[1:] = ['run', 'true']; main()"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | stack.env, capture_output=True, check=True
    )
    server = (
        "skerry_",
        "skerry.internal",
        "asyncpg",
        "pydantic_settings",
        "opentelemetry",
        "pyroute2",
    )
    assert [name for name in json.loads(run.stdout) if name.startswith(server)] == []


@pytest.mark.parametrize(
    "example", sorted((assets.ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_the_examples_run(stack, example):
    run = subprocess.run([sys.executable, example], env=os.environ | stack.env, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    assert b"42" in run.stdout
