"""Each command of docs/performance.md, with few rounds. It must give its figures, of any size."""

import re

import pytest

from tests.support import assets, languages
from tests.support.manual import ROOT, Reader, example

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def reader(tmp_path):
    variables = {"SKERRY_HOME": tmp_path, "SKERRY_CACHE_DIR": assets.CACHE}
    return Reader(ROOT, variables)


@pytest.fixture
def egress_tools():
    return languages.egress_tools()


@pytest.fixture
def microsandbox():
    """Asking for it has it fetched before the world is sealed."""


def gives(printed, *labels):
    print(printed)
    for label in labels:
        assert re.search(rf"{re.escape(label)}.*\s\d", printed), f"no figure for {label!r}"


def test_create(reader, tmp_path):
    command = example("performance.md", "skerry bench")
    printed = reader.runs(
        command.changing("docs/create-latency.svg", f"{tmp_path}/svg --rounds 2").text
    )
    gives(printed, "pool hit", "pool miss", "100,000", "skerry up")
    assert "Pool hit" in (tmp_path / "svg").read_text()


def test_placement(reader):
    command = example("performance.md", "benchmarks.placement")
    printed = reader.runs(command.changing("\n", " --seconds 2").text)
    gives(printed, "OfferSlot", "controller", "cores with no creates")
    assert printed.count("creates a second") == 2


def test_beside_microsandbox(reader, microsandbox):
    command = example("performance.md", "benchmarks.microsandbox_rival")
    printed = reader.runs(command.changing("--rounds 8", "--rounds 2").text)
    gives(printed, "\nmicrosandbox", "pool hit", "pool miss")


def test_egress(reader, egress_tools):
    command = example("performance.md", "benchmarks.egress")
    command = command.changing("sudo", f'sudo PATH="$PATH:{egress_tools}"')
    printed = reader.runs(command.changing("--rounds 3", "--rounds 1").text)
    gives(printed, "An idle sandbox adds", "\nmitmproxy", "gateway, with a secret", "direct")


def test_checkpoints_and_forks(reader):
    command = example("performance.md", "benchmarks.checkpoint")
    printed = reader.runs(command.changing("\n", " --rounds 1 --history 2").text)
    gives(printed, "Each further child", "memory, scattered", "Freeze of the first")


def test_commands_and_files(reader):
    command = example("performance.md", "benchmarks.relay")
    native, emulated = reader.runs(command.changing("\n", " --rounds 1").text).split("An emulated")
    gives(native, "a command", "write,", "read,", "output,")
    gives(emulated, "a command", "write,", "read,", "output,")


def test_e2bs_sdk(reader):
    command = example("performance.md", "benchmarks.e2b_sdk")
    printed = reader.runs(command.changing("--rounds 20", "--rounds 2").text)
    warm, cold = printed.split("with no pool")
    gives(warm, "E2B")
    gives(cold, "E2B")


def test_builds(reader):
    printed = reader.runs(example("performance.md", "benchmarks.build").text)
    gives(printed, "first build", "with nothing changed", "with one file changed", "create from")


def test_tenants(reader):
    command = example("performance.md", "benchmarks.tenants")
    gives(reader.runs(command.changing("--rounds 50", "--rounds 2").text), "quota", "key")
