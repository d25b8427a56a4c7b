"""A guest that misbehaves harms only itself, and its owner is told what happened."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from skerry import errors
from skerry_guest.wiring import BUSYBOX
from tests.support import impostor
from tests.support.waiting import eventually

# These handle what a guest sends, or learn what became of it.
SERVICES = ("api", "controller", "dataplane", "vm")


@pytest.fixture
def neighbour_works(sandbox):
    def check():
        sandbox.files.write("/root/note", b"next door")
        assert sandbox.run("cat /root/note", timeout=60).stdout == "next door"

    return check


@pytest.fixture
def rogue(stack, neighbour_works):
    """A sandbox after which the services are the same processes, and no larger than they were."""

    def pids():
        return [stack.service(name)["pid"] for name in SERVICES]

    def log_bytes():
        """Without the short line that each failed call leaves, since the owner makes those."""
        logs = b"".join(log.read_bytes() for log in stack.layout.logs.glob("*.log")).splitlines()
        return sum(len(line) for line in logs if len(line) > 1024 or b"interceptor" not in line)

    neighbour_works()
    before = pids(), stack.sandbox_traces()
    sockets, logged = len(stack.sockets("dataplane")), log_bytes()
    sizes = {name: stack.resident_kib(name) for name in SERVICES}
    with stack.client.create(disk_mib=1024) as rogue:
        yield rogue
        neighbour_works()
        grown_mib = {name: (stack.resident_kib(name) - sizes[name]) >> 10 for name in SERVICES}
        # Any snapshot's packs pass through the controller, which keeps their buffers for a while.
        assert grown_mib.pop("controller") < 128
        assert max(grown_mib.values()) < 48, grown_mib
    assert log_bytes() - logged < 8 << 10
    eventually(lambda: (pids(), stack.sandbox_traces()) == before)
    # One more may be the connection of a service that had not called it yet.
    eventually(lambda: len(stack.sockets("dataplane")) <= sockets + 1)


FLOODS = {
    "memory": "tail /dev/zero",
    "io": "dd if=/dev/zero of=/flood bs=4K count=500 oflag=direct,dsync",
    "console": "head -c 64K /dev/urandom >/dev/console",
    "kernel log": "for _ in {1..100}; do printf '<0>%0500d\\n' >/dev/kmsg; done",
}


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.long
def test_a_flood_can_be_stopped_by_its_owner(rogue, neighbour_works, flood):
    process = rogue.start(f"while :; do {FLOODS[flood]}; printf .; done 2>/dev/null")
    assert len(list(itertools.islice(process.output(), 2))) == 2
    neighbour_works()
    process.kill()
    assert process.wait().signal == signal.SIGKILL
    assert rogue.run("echo calm").stdout == "calm\n"


def test_output_that_is_read_slowly_or_never_stays_in_the_guest(rogue, neighbour_works):
    def written(process):
        return process.info().output_bytes

    held, detached = rogue.start(["yes"]), rogue.start(["yes"], detached=True)
    assert next(held.output()).data.startswith(b"y\ny\n")
    eventually(lambda: written(detached) > 100 << 20)
    assert written(held) < 32 << 20
    neighbour_works()


@pytest.mark.long
def test_a_fork_bomb_ends_at_its_timeout(rogue, neighbour_works):
    bomb = rogue.start("bomb() { bomb | bomb & }; bomb; read -r", timeout=60)
    assert b"fork" in next(bomb.output()).data
    neighbour_works()
    assert bomb.wait().timed_out
    assert rogue.run("echo calm").stdout == "calm\n"


def test_a_full_disk_takes_no_more_of_the_node_than_its_size(stack, rogue):
    assert "No space left" in rogue.run("cat /dev/zero >/full; sync").stderr
    with pytest.raises(errors.ResourceExhaustedError, match="does not fit on its disk"):
        rogue.files.write("/more", bytes(4 << 20))
    assert stack.layout.disk(rogue.id).stat().st_blocks * 512 <= 1024 << 20


# The kernel spares process 1 any signal, but not a fault of its own.
_WRECK_THE_AGENT = """
for line in open("/proc/1/maps"):
    if "[stack]" in line:
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        with open("/proc/1/mem", "wb") as memory:
            memory.seek(start)
            memory.write(bytes(end - start))
"""
ENDINGS = {
    "reboot": ([BUSYBOX, "reboot", "-f"], "shut down or rebooted"),
    "panic": ("echo c >/proc/sysrq-trigger", r"kernel panicked \(sysrq triggered crash"),
    "killed agent": (["python3", "-c", _WRECK_THE_AGENT], "its agent was killed"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_guest_that_ends_itself_is_failed_with_the_cause(rogue, ending):
    command, cause = ENDINGS[ending]
    bystander = rogue.start(["cat"])
    with pytest.raises(errors.FailedPreconditionError, match=cause):
        rogue.run(command)
    with pytest.raises(errors.FailedPreconditionError, match=cause):
        bystander.communicate()
    eventually(lambda: rogue.refresh().state == "failed")
    with pytest.raises(errors.FailedPreconditionError, match=cause):
        rogue.run("true")


def test_signals_do_not_reach_the_agent(rogue):
    line = "for name in TERM INT SEGV STOP KILL; do kill -$name 1; done"
    assert rogue.run(line).exit_code == 0
    assert rogue.run("echo alive").stdout == "alive\n"


def failure(call):
    with pytest.raises(errors.SkerryError) as error:
        call()
    return error.value


@pytest.fixture
def impersonated(rogue):
    rogue.run("echo kept >/root/note; sync")
    rogue.start(["python3", "-c", Path(impostor.__file__).read_text()], detached=True)
    eventually(lambda: failure(lambda: rogue.run(["garbage"])).reason == "AGENT_FAILED")
    return rogue


def calls(box, manner):
    """The first tells the impostor how to behave."""
    return [
        lambda: box.run([manner]),
        lambda: box.files.read(manner),
        lambda: box.files.write(manner, b"x"),
        lambda: box.files.list(manner),
        lambda: box.processes.get(manner.replace("_", "-")),
        lambda: box.processes.list(),
    ]


def test_an_agent_that_talks_nonsense_is_called_broken(impersonated):
    for manner, fault in (
        ("garbage", "a frame's header is not JSON"),
        ("huge_frames", "bytes is too large"),
        ("made_up_errors", "it sent an unknown error"),
    ):
        for call in calls(impersonated, manner) * 5:
            error = failure(call)
            assert (error.reason, fault in str(error)) == ("AGENT_FAILED", True), error


@pytest.mark.long
def test_a_sandbox_with_a_broken_agent_can_be_saved_and_booted_again(stack, impersonated):
    assert impersonated.suspend().state == "suspended"
    assert "is broken" in str(failure(impersonated.resume))
    assert impersonated.refresh().state == "suspended"
    impersonated.reboot()
    assert impersonated.run("cat /root/note").stdout == "kept\n"


@pytest.mark.long
def test_an_agent_that_says_nothing_is_given_up_on(impersonated, neighbour_works):
    with ThreadPoolExecutor(max_workers=8) as pool:
        endless = pool.submit(failure, lambda: impersonated.run(["endless_heartbeats"], timeout=1))
        silent = [pool.submit(failure, call) for call in calls(impersonated, "silence")[:4]]
        neighbour_works()
        assert "did not end the command at its timeout" in str(endless.result())
        for each in silent:
            assert "does not answer" in str(each.result())
