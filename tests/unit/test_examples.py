"""Every fenced example is run by some test or accounted for here, and all are checked at rest."""

import ast
import os
import re
import shlex
import subprocess
from itertools import dropwhile, groupby

import pytest
import typer.main

from skerry import cli
from skerry_common import settings
from tests.support import manual
from tests.support.manual import ROOT

# By the reason, each as its page and some of its words.
NOT_RUN = {
    "It is a drawing, or what a server answers": [
        ("architecture.md", "[controller]"),
        ("http.md", "event: end"),
        ("http.md", '{"error"'),
    ],
    "It runs these tests": [
        ("development.md", "scripts/test"),
        ("security.md", "scripts/test"),
        ("security.md", "FUZZ_RUNS"),
        ("performance.md", "test_soak.py"),
    ],
}


def in_language(language):
    found = [each for each in manual.examples() if each.language == language]
    return pytest.mark.parametrize("example", found, ids=str)


def named_by_tests():
    for path in ROOT.glob("tests/*/test_*.py"):
        if "tests.support.manual import" in (source := path.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "example":
                    yield manual.example(*map(ast.literal_eval, node.args))


def test_each_is_run_or_has_a_reason_why_not():
    loaded = {each for each in manual.examples() if each.language == "toml"}
    run = {*named_by_tests(), *loaded}
    excused = {manual.example(*named) for listed in NOT_RUN.values() for named in listed}
    assert sorted(map(str, set(manual.examples()) - run - excused)) == []
    assert sorted(map(str, run & excused)) == []
    fences = sum(page.read_text().count("```") for page in manual.PAGES)
    assert fences == 2 * len(run | excused)


@in_language("toml")
def test_settings_load(example, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SKERRY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SKERRY_HOME", str(tmp_path))
    (tmp_path / "skerry.toml").write_text(example.text)
    assert settings.load().model_fields_set > {"home"}


@in_language("python")
def test_python_compiles(example):
    compile(example.text, str(example), "exec")


@pytest.fixture(scope="module")
def parse():
    """The real command line, with nothing behind its commands."""

    def disarm(command):
        command.callback = lambda **_: None
        for below in getattr(command, "commands", {}).values():
            disarm(below)

    disarm(root := typer.main.get_command(cli.app))
    return lambda arguments: root.main(arguments, "skerry", standalone_mode=False)


def programs(example):
    """Each stage of each pipeline, from its program on."""
    for command in example.commands:
        line = command.replace("\\\n", "").partition("\n")[0]
        lexer = shlex.shlex(line, posix=True, punctuation_chars="|<>")
        lexer.whitespace_split = True
        for _, words in groupby(lexer, lambda word: word in ("|", "<", "<<", ">")):
            if argv := list(dropwhile(lambda word: word == "sudo" or "=" in word, words)):
                yield argv


@in_language("sh")
def test_commands_parse_and_name_what_exists(example, parse):
    subprocess.run(["bash", "-n"], input=example.text, text=True, check=True)
    for program, *arguments in programs(example):
        if program.rpartition("/")[2] == "skerry":
            parse(arguments)
        elif program == ".venv/bin/python":
            source = (ROOT / f"{arguments[1].replace('.', '/')}.py").read_text()
            flags = [word for word in arguments if word.startswith("--")]
            assert [flag for flag in flags if f'add_argument("{flag}"' not in source] == []
    paths = r"(?<![\w/])((?:scripts|deploy|tests|docs)/[\w.*/-]+)(?:::(\w+))?"
    for path, test in re.findall(paths, example.text):
        # The example makes those itself.
        assert any(ROOT.glob(path)) or "/secrets/" in path
        assert not test or f"def {test}(" in (ROOT / path).read_text()
    variables = {name.lower() for name in re.findall(r"\bSKERRY_(\w+)", example.text)}
    assert variables <= {*settings.Settings.model_fields, "url", "http_url", "api_key"}
