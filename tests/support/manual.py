"""The fenced examples of the README and docs/, and a reader who types them in.

`tests/unit/test_examples.py` counts an example as run if a test names it in a call of `example`.
"""

import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# The tests are root already, and the real one would drop the variables that name their stack.
_SUDO = 'sudo() { [[ $1 != --preserve-env=* ]] || shift; env "$@"; }'
_BASH = ("bash", "-e", "-o", "pipefail", "-c", f'{_SUDO}; eval "$0"')


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """Each with the lines that continue it, and with its here-document."""
        with_document = r".*<<'(\w+)'\n(?:.*\n)*?\1\n"
        found = re.finditer(rf"{with_document}|(?:.*\\\n)*.+\n", self.text)
        return [match[0] for match in found]

    def changing(self, old, new):
        """For a placeholder, or for what the tests' world does not have."""
        assert old in self.text, f"{self} no longer has {old!r}"
        return replace(self, text=self.text.replace(old, str(new)))

    def without(self, start):
        kept = [command for command in self.commands if not command.startswith(start)]
        assert kept != self.commands, f"{self} no longer has {start!r}"
        return replace(self, text="".join(kept))


def examples():
    for page in PAGES:
        text = page.read_text()
        for match in re.finditer(r"^ *```(.*)\n((?:.*\n)*?) *```$", text, re.MULTILINE):
            yield Example(page.name, text.count("\n", 0, match.start()) + 1, *match.groups())


def example(page, words):
    """The one on that page which has those words."""
    found = [each for each in examples() if each.page == page and words in each.text]
    assert len(found) == 1, f"{len(found)} examples in {page} have {words!r}"
    return found[0]


class Reader:
    """Each method returns what was printed, and fails if a command does."""

    def __init__(self, folder, variables, within=()):
        """`within` is a command that runs another, elsewhere."""
        self.folder = folder
        self._bash = (*within, *_BASH)
        self._env = os.environ | variables
        self._env["PATH"] = f"{Path(sys.executable).parent}:{self._env['PATH']}"

    def saves(self, files):
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)

    def runs(self, script, stdin=""):
        return self._run([*self._bash, script], stdin)

    def runs_python(self, example, given=""):
        """`given` makes the names that the page takes for granted."""
        return self._run([sys.executable, "-c", f"{given}\n{example.text}"], "")

    def types(self, example, stdin="", endless=None, until=None):
        """Returns each command's output. One with the word `endless` gets Ctrl-C after `until`."""
        return [
            self._interrupt(command, until)
            if endless and endless in command
            else self.runs(command, stdin)
            for command in example.commands
        ]

    def _run(self, argv, stdin):
        run = subprocess.run(
            argv, input=stdin, cwd=self.folder, env=self._env, capture_output=True, text=True
        )
        assert run.returncode == 0, f"{argv[-1]}\n{run.stdout[-2000:]}{run.stderr[-2000:]}"
        return run.stdout

    def _interrupt(self, command, until):
        screen = self.folder / "screen"
        with screen.open("w") as output:
            process = subprocess.Popen(
                [*self._bash, command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=self._env,
                start_new_session=True,
            )
        try:
            eventually(lambda: process.poll() is not None or until(screen.read_text()))
            assert process.poll() is None, f"{command}{screen.read_text()}"
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(60) in (0, 128 + signal.SIGINT), screen.read_text()
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        return screen.read_text()
