"""Commands in terminals, and `skerry shell` under a real one."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios

import pytest

from skerry import Terminal
from tests.support.waiting import eventually


class Window:
    """A terminal on this side, with someone at its keyboard."""

    def __init__(self, stack):
        self._stack = stack
        self._outer, self._inner = os.openpty()
        self._seen = b""
        self.program = None
        self.resize(100, 30)

    def open(self, *arguments):
        self.program = subprocess.Popen(
            ["setsid", "--ctty", *self._stack.command, *arguments],
            env=os.environ | self._stack.env | {"TERM": "screen"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._inner),
        )

    def modes(self):
        return termios.tcgetattr(self._inner)

    def resize(self, columns, rows):
        fcntl.ioctl(self._outer, termios.TIOCSWINSZ, struct.pack("HH4x", rows, columns))

    def type(self, keys):
        os.write(self._outer, keys.encode())

    def expect(self, text):
        while text.encode() not in self._seen:
            assert select.select([self._outer], [], [], 60)[0], self._seen
            self._seen += os.read(self._outer, 65536)
        self._seen = self._seen.partition(text.encode())[2]

    def close(self):
        self.program.kill()
        self.program.wait()
        os.close(self._outer)
        os.close(self._inner)


@pytest.fixture
def window(stack):
    window = Window(stack)
    yield window
    window.close()


def test_a_terminal_is_the_commands_own_and_can_be_resized(sandbox):
    line = "trap 'stty size >$(tty); exit 3' WINCH; stty size >/dev/tty; sleep 600 & wait"
    process, seen = sandbox.start(line, terminal=(120, 40), user="user"), b""
    while not seen.endswith(b"\n"):
        seen += next(process.output()).data
    assert seen == b"40 120\r\n"
    process.resize(90, 20)
    result = process.communicate()
    assert (result.stdout, result.exit_code) == ("20 90\r\n", 3)
    assert process.info().terminal == Terminal(90, 20)


def test_a_terminal_loses_no_output_and_passes_on_the_end_of_input(sandbox):
    result = sandbox.run("wc -c; seq 20000 >&2", terminal=(80, 24), stdin="abc")
    assert result.stdout == "abc3\r\n" + "".join(f"{n}\r\n" for n in range(1, 20001))


def test_a_shell_is_like_ssh(window, sandbox):
    before = window.modes()
    window.open("shell", sandbox.id, "--user", "user")
    window.expect(f"user@{sandbox.id}:~$ ")
    assert not window.modes()[3] & (termios.ICANON | termios.ECHO | termios.ISIG)
    window.type("echo $0 $TERM $FROM_SANDBOX $(stty size)\r")
    window.expect("-bash screen yes 30 100\r\n")
    window.resize(70, 25)
    eventually(lambda: sandbox.processes.list()[-1].terminal == (70, 25))
    window.type("sh -c 'stty size; exec sleep 600'\r")
    window.expect("25 70\r\n")
    window.type("\x1a")
    window.expect("Stopped")
    window.type("kill -KILL %1; sh -c 'echo $((6 * 7)) again; exec sleep 600'\r")
    window.expect("42 again")
    window.type("\x03")
    window.expect("~$ ")
    window.type("exit $(($? - 100))\r")
    assert window.program.wait(60) == 30
    assert window.modes() == before


def test_ending_the_client_hangs_up_and_restores_the_terminal(window, sandbox):
    before = window.modes()
    window.open("exec", "-t", "--name", "held", "-s", sandbox.id, "--", "echo ready; exec cat")
    window.expect("ready")
    window.program.terminate()
    assert window.program.wait(60) == 128 + signal.SIGTERM
    assert window.modes() == before
    assert sandbox.processes.attach("held").wait().signal == signal.SIGHUP


def test_a_detached_terminal_can_be_joined_and_left(window, sandbox):
    process = sandbox.start("echo earlier; exec tr a-z A-Z", terminal=(80, 24), detached=True)
    window.open("attach", sandbox.id, process.id)
    window.expect("earlier")
    window.type("~~quiet\r")
    window.expect("\n~QUIET")
    eventually(lambda: process.info().terminal == (100, 30))
    window.type("~.")
    window.expect(f"left {process.id} running")
    assert window.program.wait(60) == 0
    process.close_stdin()
    assert process.wait().exit_code == 0


def test_commands_piped_into_a_shell_get_no_terminal(stack, sandbox):
    result = stack.skerry("shell", sandbox.id, stdin=b"echo $0; tty\n")
    assert (result.stdout, result.returncode) == (b"-bash\nnot a tty\n", 1)
