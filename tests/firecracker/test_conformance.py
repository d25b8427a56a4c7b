import json
import re

import pytest

from tests.support.kvm_host import must, with_env


async def test_firecracker_passes_the_conformance_suite(kvm_host):
    pytest_there = with_env(
        f"{kvm_host.python} -m pytest tests/conformance -q --timeout=180 -p no:cacheprovider",
        CONFORMANCE_VMM="firecracker",
        TESTS_CACHE=kvm_host.cache,
    )
    base = f"--basetemp={kvm_host.scratch}/conformance"
    output = await must(kvm_host, f"cd {kvm_host.checkout} && {pytest_there} {base}")
    print(output)
    assert re.fullmatch(r"\d\d+ passed in .*", output.splitlines()[-1]), output


@pytest.mark.long
async def test_doctor_chooses_firecracker_and_proves_it(on_node):
    output = await on_node("doctor --json 2>/dev/null || true")
    checks = {check["name"]: check for check in json.loads(output)}
    assert checks["vmm"]["detail"] == "firecracker, because KVM is available"
    assert all(checks[name]["ok"] for name in ("boot", "snapshot", "restore")), checks
