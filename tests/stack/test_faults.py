"""Services die, and steps of a create fail. Nothing is lost, and nothing is left behind."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from skerry import errors
from tests.support.faults import immutable, replaced
from tests.support.waiting import eventually

SERVICES = ["postgres", "api", "controller", "vm", "template", "volume", "network", "dataplane"]
SERVICES += ["credential", "gateway"]


@pytest.fixture(autouse=True)
def _leaves_nothing(stack, sandbox):
    before = stack.ok("ls", "-q"), stack.sandbox_traces()
    yield
    stack.wait_until_well()
    eventually(lambda: (stack.ok("ls", "-q"), stack.sandbox_traces()) == before)


def default_snapshot(stack):
    return min(stack.layout.pool.glob("snapshots/base-*"), key=lambda path: path.stat().st_mtime)


@pytest.mark.parametrize("service", SERVICES)
def test_a_running_command_loses_nothing_when_a_service_is_killed(stack, sandbox, service):
    process = sandbox.start("seq 1 3000; read -r; seq 3001 6000")
    first = next(process.output()).data
    stack.kill(service)
    output = first + process.communicate("\n").stdout_bytes
    assert output.split() == [b"%d" % number for number in range(1, 6001)]
    stack.wait_until_well()
    assert sandbox.refresh().state == "running"


@pytest.mark.parametrize("service", SERVICES)
def test_a_create_is_done_or_undone_when_a_service_is_killed_in_it(stack, service):
    def new_jails():
        return set(stack.layout.jails.glob("*/*/console")) - before

    before = set(stack.layout.jails.glob("*/*/console"))
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(stack.client.create, name="interrupted")
        eventually(lambda: new_jails() or creating.done())
        stack.kill(service)
        with suppress(errors.AbortedError, errors.UnavailableError):
            assert creating.result().run("echo alive").stdout == "alive\n"
            creating.result().delete()


@pytest.mark.parametrize("step", ["network", "disk", "vmm_start", "restore"])
def test_a_create_that_fails_at_any_step_unwinds_and_can_be_repeated(stack, step):
    snapshot, before = default_snapshot(stack), stack.sandbox_traces()
    fault = {
        "network": lambda: immutable(stack.layout.namespaces),
        "disk": lambda: replaced(snapshot / "frozen/disk", None),
        "vmm_start": lambda: replaced(snapshot / "kernel", b"not a kernel"),
        "restore": lambda: replaced(snapshot / "state", b"not device state"),
    }[step]
    with fault(), pytest.raises(errors.SkerryError):
        stack.client.create(name="unlucky", request_id=f"fails-at-{step}")
    assert stack.sandbox_traces() == before
    query = "SELECT id FROM sandboxes WHERE name = 'unlucky' ORDER BY create_time DESC LIMIT 1"
    assert step in {span.name for span in stack.client.trace(stack.sql(query)).spans if span.failed}
    stack.client.create(name="unlucky", request_id=f"fails-at-{step}").delete()
    # These faults are not ones that Skerry foresees, so it rightly logged where they struck.
    for log in stack.layout.logs.glob("*.log"):
        if log.stem == {"network": "network", "disk": "volume"}.get(step):
            assert "Traceback" in log.read_text()
            os.truncate(log, 0)


def test_a_create_whose_vm_dies_before_it_wakes_is_tried_twice_and_unwinds(stack):
    snapshot, before = default_snapshot(stack), stack.sandbox_traces()
    with replaced(snapshot / "frozen/memory", b""):
        os.truncate(snapshot / "frozen/memory", 512 << 20)
        with pytest.raises(errors.SkerryError, match="failed to wake"):
            stack.client.create(name="sleeper")
    assert stack.sandbox_traces() == before
    trace = stack.client.trace(stack.sql("SELECT id FROM sandboxes WHERE name = 'sleeper'"))
    assert [span.failed for span in trace.spans if span.name == "wake"] == [True, True]


def test_a_sandbox_whose_vm_dies_is_failed_with_the_cause_and_keeps_its_disk(stack):
    before = stack.sandbox_traces()
    with stack.client.create() as sandbox:
        process = sandbox.start(["cat"])
        os.kill(stack.vmm_pid(sandbox.id), signal.SIGKILL)
        with pytest.raises(errors.FailedPreconditionError, match="killed by signal 9"):
            process.communicate()
        eventually(lambda: sandbox.refresh().state == "failed")
        assert "killed by signal 9" in stack.complaint("exec", sandbox.id, "true", status=125)
        manifest = stack.layout.state("vm") / f"sandboxes/{sandbox.id}.json"
        kept = {str(stack.layout.live(sandbox.id)), str(manifest)}
        eventually(lambda: stack.sandbox_traces() - before == kept)


def test_deleting_a_sandbox_ends_its_commands_with_an_error(stack):
    with stack.client.create() as sandbox:
        process = sandbox.start(["cat"])
    with pytest.raises(errors.FailedPreconditionError, match="it was deleted"):
        process.communicate()


@pytest.mark.long
def test_a_delete_during_a_create_wins(stack):
    with ThreadPoolExecutor() as pool:
        labels = {"fate": "doomed"}
        # A new shape must boot first, which leaves time to delete it.
        creating = pool.submit(stack.client.create, labels=labels, memory_mib=260)
        (doomed,) = eventually(lambda: stack.client.list(labels=labels))
        doomed.delete()
        with pytest.raises(errors.AbortedError, match="deleted while it was being created"):
            creating.result()


@pytest.mark.long
async def test_a_cancelled_create_leaves_no_sandbox(stack):
    async with stack.async_client() as client:
        labels = {"fate": "cancelled"}
        creating = asyncio.create_task(client.create(labels=labels, memory_mib=264))
        await asyncio.to_thread(eventually, lambda: stack.client.list(labels=labels))
        creating.cancel()
        with pytest.raises(asyncio.CancelledError):
            await creating
        assert await client.list(labels=labels) == []
