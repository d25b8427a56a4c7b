"""Running commands in a sandbox. The Firecracker tier runs some of these too."""

import asyncio
import hashlib
import io
import random
import signal

import pytest

from skerry import errors, limits
from tests.support.waiting import eventually


def test_a_shell_line_and_an_argument_list(sandbox):
    assert sandbox.run("python3 -c 'print(6 * 7)'").stdout == "42\n"
    awkward = ["a b", "$HOME", "'; echo injected", "", "é\n"]
    assert sandbox.run(["printf", "%s|", *awkward]).stdout == "|".join([*awkward, ""])


def test_the_streams_are_apart_and_byte_exact(sandbox):
    result = sandbox.run(r"printf 'out\0\377\r\n'; printf 'err\376' >&2; exit 3")
    assert (result.stdout_bytes, result.stderr_bytes) == (b"out\0\xff\r\n", b"err\xfe")
    assert (result.exit_code, result.signal, result.timed_out) == (3, None, False)


def test_a_signal_is_told_from_an_exit_status(sandbox):
    killed, exited = sandbox.run("kill -TERM $$"), sandbox.run("exit 143")
    assert (killed.exit_code, killed.signal) == (143, signal.SIGTERM)
    assert (exited.exit_code, exited.signal) == (143, None)


def test_environment_folder_and_user(sandbox):
    line = 'echo "$FROM_SANDBOX $EXTRA $HOME $PWD $(id -un)"'
    assert sandbox.run(line).stdout == "yes  /root /root root\n"
    chosen = sandbox.run(line, env={"FROM_SANDBOX": "no", "EXTRA": "a=b"}, cwd="/tmp", user="user")
    assert chosen.stdout == "no a=b /home/user /tmp user\n"
    assert sandbox.run("id -u >/dev/stdout; id -G", user="4242").stdout == "4242\n0\n"


def test_output_arrives_while_the_command_waits_for_input(sandbox):
    process = sandbox.start("echo name?; read -r name; echo hello $name")
    output = process.output()
    assert next(output).data == b"name?\n"
    process.write("Skerry\n")
    assert b"".join(piece.data for piece in output) == b"hello Skerry\n"
    assert process.exit.exit_code == 0


def test_megabytes_pass_through_in_both_directions_at_once(sandbox):
    data = random.Random(1).randbytes(6 << 20)
    result = sandbox.run(["cat"], stdin=io.BytesIO(data))
    assert hashlib.sha256(result.stdout_bytes).digest() == hashlib.sha256(data).digest()


def test_input_is_empty_unless_given_and_may_go_unread(sandbox):
    assert sandbox.run(["wc", "-c"]).stdout == "0\n"
    assert sandbox.run(["head", "-c", "2"], stdin=iter(lambda: b"y" * 65536, None)).stdout == "yy"


def test_a_failing_source_of_input_is_raised_and_not_taken_for_its_end(sandbox):
    def source():
        yield b"half"
        raise RuntimeError("the source broke")

    with pytest.raises(RuntimeError, match="the source broke"):
        sandbox.run("cat; touch /tmp/saw-the-end", stdin=source())
    assert sandbox.run("test -e /tmp/saw-the-end").exit_code == 1


async def test_many_commands_run_at_once(stack, sandbox):
    """None can finish until all have started."""
    count = 20
    async with stack.async_client() as client:
        same = await client.get(sandbox.id)
        processes = await asyncio.gather(*(same.start(["cat"]) for _ in range(count)))
        results = await asyncio.gather(*(p.communicate(f"{n}") for n, p in enumerate(processes)))
    assert [result.stdout for result in results] == [f"{n}" for n in range(count)]


def test_a_timeout_ends_the_whole_process_tree(sandbox):
    escapees = "(setsid nohup sleep 7001 >/dev/null 2>&1 &); trap '' TERM; sleep 7002 &"
    wait = "until [ $(pgrep -cf '^sleep 700') = 2 ]; do :; done; echo started; wait"
    result = sandbox.run(f"{escapees} {wait}", timeout=10)
    assert (result.stdout, result.timed_out, result.signal) == ("started\n", True, signal.SIGKILL)
    eventually(lambda: sandbox.run(["pgrep", "-f", "^sleep 700"]).exit_code == 1)


def test_a_background_child_neither_holds_up_the_result_nor_dies(sandbox):
    child = "read -r </tmp/go; seq 100000; touch /tmp/survived"
    assert sandbox.run(f"mkfifo /tmp/go; ({child}) & echo done").stdout == "done\n"
    sandbox.run("echo >/tmp/go")
    eventually(lambda: sandbox.run("test -e /tmp/survived").exit_code == 0)


def test_a_signal_reaches_the_command(sandbox):
    process = sandbox.start("trap 'echo caught; exit 5' USR1; echo ready; sleep 600 & wait")
    assert next(process.output()).data == b"ready\n"
    process.signal(signal.SIGUSR1)
    result = process.communicate()
    assert (result.stdout, result.exit_code) == ("caught\n", 5)


@pytest.mark.parametrize(
    ("command", "options", "reason", "named"),
    [
        (["no-such-program"], {}, "PROGRAM_NOT_FOUND", "'no-such-program'"),
        (["ls -l"], {}, "PROGRAM_NOT_FOUND", "shell line"),
        (["/etc/passwd"], {}, "PROGRAM_NOT_EXECUTABLE", "'/etc/passwd'"),
        (["true"], {"cwd": "/nowhere"}, "WORKING_FOLDER_NOT_FOUND", "'/nowhere'"),
        (["true"], {"cwd": "/etc/passwd"}, "WORKING_FOLDER_NOT_FOUND", "not a folder"),
        (["true"], {"user": "nobody-here"}, "USER_NOT_FOUND", "'nobody-here'"),
        ([], {}, "INVALID_ARGUMENT", "argv and shell"),
        (["echo", "a\0b"], {}, "INVALID_ARGUMENT", "NUL"),
        (["echo", "\udcff"], {}, "INVALID_ARGUMENT", "UTF-8"),
        (["true"], {"env": {"A=B": ""}}, "INVALID_ARGUMENT", "'A=B'"),
        (["echo", "x" * (limits.MAX_STRING_BYTES + 1)], {}, "OUT_OF_LIMITS", "131071"),
    ],
)
def test_a_command_that_cannot_start_says_why(sandbox, command, options, reason, named):
    with pytest.raises(errors.SkerryError, match=named) as error:
        sandbox.run(command, **options)
    assert error.value.reason == reason


def test_the_largest_allowed_command_runs(sandbox):
    argv = ["printf", "%s", *["\x01" * limits.MAX_STRING_BYTES] * 3]
    result = sandbox.run(argv, env={"BIG": "\x01" * (limits.MAX_STRING_BYTES - 4)})
    assert result.stdout == "".join(argv[2:])
