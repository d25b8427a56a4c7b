"""E2B's baseline SDK, and its SDK for Node. The other `test_e2b` modules use its newest."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import e2b_hosts, languages

pytestmark = pytest.mark.usefixtures("e2b_env")


@pytest.fixture
def e2b_npm():
    return languages.e2b_npm()


@pytest.fixture(scope="module", autouse=True)
def without_their_templates(stack, e2b_env):
    yield
    stack.forget_builds()


@pytest.mark.parametrize("journey", ["sandboxes", "templates"])
def test_the_baseline_sdk(journey, e2b_baseline, internet, tmp_path):
    e2b_hosts.run_baseline(journey, e2b_baseline, internet, tmp_path)


def test_the_sdk_for_node(e2b_npm, internet, tmp_path):
    node, folder = e2b_npm
    result = subprocess.run(
        e2b_hosts.resolving(tmp_path, node, "--input-type=module"),
        input=Path(e2b_hosts.__file__).with_name("e2b_journey.mjs").read_text(),
        env=os.environ | {"NODE_EXTRA_CA_CERTS": str(internet.ca_file), "SCRATCH": str(tmp_path)},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr[-4000:]
    assert internet.site.last("/from-node").headers["authorization"] == "Bearer a-value-from-node"
