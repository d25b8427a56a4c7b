"""Pause, suspend, checkpoint, rollback and fork. The Firecracker tier runs the first two."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from skerry import Idle, Schedule, errors
from skerry.v1 import sandbox_pb2, sandbox_pb2_grpc
from tests.support.counter import Counter
from tests.support.waiting import eventually


@pytest.fixture
def box(stack):
    with stack.client.create() as box:
        yield box


@pytest.fixture(autouse=True)
def _leaves_no_checkpoint(stack):
    yield
    for checkpoint in stack.client.checkpoints.list():
        stack.client.checkpoints.delete(checkpoint)


async def test_a_process_keeps_its_count_pid_and_open_file_through_everything(stack, restart):
    """By turns from the command line, the SDK and bare gRPC."""
    with stack.client.create(name="worker") as box, stack.channel() as channel:
        api, counter = sandbox_pb2_grpc.SandboxServiceStub(channel), Counter.start(box)
        stack.ok("pause", "worker")
        assert box.refresh().state == "paused"
        box.resume()
        counter.step(box)

        before, then = stack.ok("checkpoint", "worker", "--name", "before").strip(), counter.copy()
        counter.step(box)
        request = sandbox_pb2.SuspendSandboxRequest(sandbox="worker")
        assert (
            api.SuspendSandbox(request, metadata=stack.metadata).state
            == sandbox_pb2.Sandbox.STATE_SUSPENDED
        )
        stack.ok("resume", "worker")
        counter.step(box)

        await restart()
        assert box.refresh().state == "suspended"
        counter.step(box)

        stack.ok("rollback", "worker", before)
        then.step(box)
        children = [
            stack.client.get(id) for id in stack.ok("fork", "worker", "--count", "5").split()
        ]
        assert {(child.info.parent, child.info.vmm) for child in children} == {
            (box.id, box.info.vmm)
        }
        for each in (*children, box):
            then.copy().step(each)
        line = "read -r r </proc/sys/kernel/random/uuid; echo $HOSTNAME $r $(</etc/machine-id)"
        names, *rest = zip(*(each.run(line).stdout.split() for each in children), strict=True)
        assert (list(names), [len(set(each)) for each in rest]) == (
            [c.id for c in children],
            [5, 5],
        )
        stack.ok("rm", *names)


def test_a_reader_notices_nothing_but_a_pause(stack):
    # The sandbox goes first, or after a failure the pool would wait for its reader for ever.
    with ThreadPoolExecutor() as pool, stack.client.create() as box:
        # With any other timeout, bash drops a line that arrives as the time runs out.
        process = box.start(
            "n=0; until read -t 0; do seq $((n+1)) $((n+=500)); sleep 0.02; done; echo $n >&2"
        )
        reading = pool.submit(process.communicate)
        box.checkpoint()
        (child,) = box.fork()
        child.delete()
        box.pause()
        # This wakes it.
        process.write("\n")
        result = reading.result()
        now, clock = time.time(), float(box.run("echo $EPOCHREALTIME").stdout)
    assert result.stdout.split() == [str(n) for n in range(1, int(result.stderr) + 1)]
    assert now - 1 < clock < time.time() + 1


def test_a_suspended_sandbox_holds_nothing_and_its_reader_is_told_and_can_go_on(stack):
    before = stack.sandbox_traces()
    with stack.client.create(idle=Idle(manual_wake=True)) as box:
        process = box.start("read -r line; echo $line")
        box.suspend()
        assert stack.sandbox_traces() == before
        with pytest.raises(errors.FailedPreconditionError, match="it was suspended"):
            next(process.output())
        assert "is suspended" in stack.complaint("exec", box.id, "true", status=125)
        assert "is suspended, so pause is not possible" in stack.complaint("pause", box.id)
        assert box.suspend().state == "suspended"
        assert box.resume().state == box.resume().state == "running"
        assert process.communicate("still here\n").stdout == "still here\n"


def test_a_suspend_does_not_make_a_waiting_caller_kill_its_command(box):
    def suspend(_):
        box.suspend()

    with pytest.raises(errors.FailedPreconditionError, match="it was suspended"):
        box.run("echo $$ | tee /run/pid; exec sleep 600", on_stdout=suspend)
    assert box.refresh().state == "suspended"
    assert box.run("kill -0 $(</run/pid)").exit_code == 0


@pytest.mark.long
def test_a_rollback_keeps_other_checkpoints_and_todays_policy(stack, box):
    counter, states = Counter.start(box), {}
    for name in ("one", "two", "three"):
        box.checkpoint(name)
        states[name] = counter.copy()
        counter.step(box)
    box.set_policy("api.test")
    stack.ok("checkpoint", "rm", "two")
    for name in ("one", "three", "one"):
        box.rollback(name)
        states[name].copy().step(box)
    assert box.run("curl -s http://api.test/").stdout == "hello from api.test\n"
    assert [each["name"] for each in stack.json("checkpoint", "ls", box.id)] == ["three", "one"]
    assert "already has a checkpoint" in stack.complaint("checkpoint", box.id, "--name", "one")
    assert "has no checkpoint 'two'" in stack.complaint("rollback", box.id, "two")


@pytest.mark.long
def test_a_checkpoint_outlives_its_sandbox_and_a_child_outlives_both(stack):
    stack.forget_builds()
    with stack.client.create(env={"KEPT": "yes"}, allow="api.test") as parent:
        counter, checkpoint = Counter.start(parent), parent.checkpoint("shared")
    assert stack.ok("run", "--from", "shared", "--shell", "echo $KEPT $(</root/count)") == "yes 1\n"
    assert "ask for a cold boot" in stack.complaint("create", "--from", "shared", "--memory", "1G")
    with stack.client.create(checkpoint=checkpoint, disk_mib=9000) as child:
        assert (child.info.allow, child.info.checkpoint) == ([], checkpoint.id)
        child.suspend()
        stack.client.checkpoints.delete(checkpoint)
        # The node's copy of the checkpoint has gone, and then the child's own is taken away too.
        eventually(lambda: len(stack.snapshots()) == 1)
        stack.drop_snapshots_from_the_node()
        counter.step(child)
    eventually(lambda: not (stack.snapshots() or stack.objects("snp-*")))


@pytest.mark.long
def test_a_disk_checkpoint_has_an_unsynced_file_and_boots_in_a_new_shape(stack, box):
    counter = Counter.start(box)
    checkpoint = stack.json("checkpoint", box.id, "--disk-only")
    assert stack.json("checkpoint", "get", checkpoint["id"]) == checkpoint
    assert (checkpoint["freeze_seconds"], checkpoint["stored_bytes"] < 1 << 20) == (0, True)
    with stack.client.create(checkpoint=checkpoint["id"], memory_mib=300) as booted:
        counter.check_only_its_file_is_left(booted)
        assert booted.run("hostname").stdout.strip() == booted.id


@pytest.mark.long
def test_a_failed_sandbox_is_not_stranded(stack, box):
    counter = Counter.start(box)
    checkpoint, then = box.checkpoint(), counter.copy()
    counter.step(box)
    with pytest.raises(errors.FailedPreconditionError):
        box.run("sync; echo c >/proc/sysrq-trigger")
    eventually(lambda: box.refresh().state == "failed")
    for verb in ("pause", "suspend", "resume", "checkpoint", "fork"):
        assert "is failed" in stack.complaint(verb, box.id)
    assert box.checkpoint(disk_only=True).disk_only
    assert "a disk only grows" in stack.complaint("reboot", box.id, "--disk", "2G")
    stack.ok("reboot", box.id, "--memory", "300M", "--disk", "9G")
    counter.check_only_its_file_is_left(box)
    assert (box.refresh().memory_mib, box.info.failure) == (300, "")
    assert box.rollback(checkpoint).memory_mib == 512
    then.step(box)


@pytest.mark.long
def test_a_fork_has_the_policy_its_own_audit_trail_and_own_secrets_only_by_request(
    stack, box, internet
):
    def sent_by(sandbox):
        assert sandbox.run(["curl", "-sf", "https://api.test/"]).exit_code == 0
        return internet.site.seen[-1].headers.get("authorization")

    box.set_policy("api.test")
    stack.client.secrets.set("own", "the-parents", hosts="api.test", sandbox=box.id)
    waiting = box.start("curl -sN http://api.test/events; echo $? >/run/ended")
    next(waiting.output())
    with box.fork()[0] as plain, box.fork(pass_secrets=True)[0] as trusted:
        assert (sent_by(plain), sent_by(trusted)) == (None, "Bearer the-parents")
        # A connection that it inherited is reset, and the parent's goes on.
        assert eventually(lambda: plain.run("cat /run/ended").stdout) == "56\n"
        assert box.run("test -e /run/ended").exit_code == 1
    assert {each.path for each in stack.client.audit.list(sandbox=plain.id)} == {"", "/"}
    box.pause()
    stack.client.secrets.set("late", "any-value", hosts="b.test", env="LATE", sandbox=box.id)
    assert box.run("echo $LATE").stdout == "skerry-placeholder-late\n"
    box.suspend()
    assert sent_by(box) == "Bearer the-parents"


@pytest.mark.long
def test_a_fork_that_does_not_fit_makes_nothing(stack, box):
    before = stack.ok("ls", "-q")
    assert "count cannot be 101" in stack.complaint("fork", box.id, "-n", "101")
    (node,) = (each for each in stack.client.nodes.list() if each.connected)
    checkpoint = box.checkpoint()
    # Each copy now asks for more than half of what is free.
    stack.sql(f"UPDATE snapshots SET memory_mib = {node.memory_mib * 2 // 3}")
    with pytest.raises(errors.ResourceExhaustedError):
        box.fork(2, checkpoint=checkpoint)
    assert stack.ok("ls", "-q") == before


def test_a_fork_whose_answer_no_client_would_accept_is_refused_beforehand(stack):
    with stack.client.create(env={"A": "a" * 125_000, "B": "b" * 125_000}) as box:
        assert "17 copies has 425" in stack.complaint("fork", box.id, "-n", "17")


def test_racing_operations_take_turns(stack, box):
    counter, checkpoint = Counter.start(box), box.checkpoint()

    def attempt(operation):
        with suppress(errors.FailedPreconditionError):
            operation()

    racers = [box.pause, box.suspend, box.resume, box.checkpoint, lambda: box.rollback(checkpoint)]
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(attempt, racers * 2))
    counter.step(box)


def test_a_repeated_request_is_carried_out_once(stack, box):
    with stack.channel() as channel:
        api = sandbox_pb2_grpc.SandboxServiceStub(channel)
        request = sandbox_pb2.ForkSandboxRequest(sandbox=box.id, count=2, request_id="once")
        first, again = (api.ForkSandbox(request, metadata=stack.metadata) for _ in range(2))
        assert first == again
        gone, kept = (child.id for child in first.sandboxes)
        stack.ok("rm", gone)
        api.ForkSandbox(request, metadata=stack.metadata)
        stack.ok("rm", kept)
        other = sandbox_pb2.PauseSandboxRequest(sandbox=box.id, request_id="once")
        assert "use a new one" in api.PauseSandbox.future(other, metadata=stack.metadata).details()


@pytest.mark.long
def test_an_idle_sandbox_pauses_then_suspends_then_goes_though_it_is_polled(stack):
    id = stack.ok("create", "--pause-after", "1s", "--idle-timeout", "3s").strip()
    box = stack.client.get(id)
    # While a caller is attached it is in use, however quiet the command is.
    assert box.run("sleep 4; echo done").stdout == "done\n"
    assert box.refresh().state != "suspended"
    eventually(lambda: box.refresh().state == "paused")
    stack.kill("controller")
    stack.kill("dataplane")
    eventually(lambda: box.refresh().state == "suspended")
    assert box.run("echo woken").stdout == "woken\n"
    stack.ok("timers", id, "--delete-after", "2s")
    eventually(lambda: id not in stack.ok("ls", "-q"))


def test_a_detached_process_counts_only_if_asked_and_a_lifetime_ends_even_that(stack):
    with stack.client.create() as ignored, stack.client.create() as counted:
        for box, count_detached in ((counted, True), (ignored, False)):
            box.run("sleep 600 &")
            box.set_idle(Idle(pause_after=1, count_detached=count_detached))
        eventually(lambda: ignored.refresh().state == "paused")
        later = "active_time > create_time + interval '5 s'"
        looked = f"SELECT {later} FROM sandboxes WHERE id = '{counted.id}'"
        eventually(lambda: stack.sql(looked) == "t")
        assert counted.refresh().state == "running"
        counted.set_idle(Idle(lifetime=1, count_detached=True))
        eventually(lambda: counted.id not in stack.ok("ls", "-q"))


@pytest.mark.long
def test_a_schedule_keeps_the_latest_and_skips_when_nothing_changed(stack, box):
    def taken(disk_only):
        found = stack.client.checkpoints.list(sandbox=box.id)
        return [each.id for each in found if each.scheduled and each.disk_only == disk_only]

    def after_it_has_looked(times):
        query = f"SELECT full_checkpoint_time FROM sandboxes WHERE id = '{box.id}'"
        looks = set()
        eventually(lambda: looks.add(stack.sql(query)) or len(looks) > times)
        return taken(True), taken(False)

    own = box.checkpoint("own")
    box.set_schedule(Schedule(disk_every=1, disk_kept=2))
    for number in range(3):
        before = taken(True)
        box.run(f"echo {number} >/root/file")
        eventually(lambda before=before: taken(True) != before)
    assert len(taken(True)) == 2
    box.set_schedule(Schedule(full_every=1, full_kept=1))
    disk, full = after_it_has_looked(2)
    assert (len(full), after_it_has_looked(2)) == (1, (disk, full))
    box.run("echo only in memory >/dev/shm/file")
    eventually(lambda: taken(False) != full)
    assert (len(taken(False)), stack.client.checkpoints.get("own")) == (1, own)


@pytest.mark.long
def test_random_operations_agree_with_a_model(stack):
    """Whatever is done, each sandbox counts on from where the model says, or refuses as it says."""
    chance, first = random.Random(4), stack.client.create()
    models = {first: ("running", Counter.start(first))}
    checkpoints = {}
    verbs = ["step"] * 3 + ["checkpoint", "rollback"] * 2
    verbs += ["pause", "suspend", "resume", "fork", "create", "forget", "evict", "delete"]
    for _ in range(70):
        box, verb = chance.choice(list(models)), chance.choice(verbs)
        state, counter = models[box]
        own = [each for each in checkpoints if each.sandbox == box.id]
        if verb == "step":
            counter.step(box)
            state = "running"
        elif verb == "pause" and state == "suspended":
            with pytest.raises(errors.FailedPreconditionError, match="is suspended"):
                box.pause()
        elif verb in ("pause", "suspend", "resume"):
            getattr(box, verb)()
            state = {"pause": "paused", "suspend": "suspended", "resume": "running"}[verb]
        elif verb == "checkpoint":
            checkpoints[box.checkpoint()] = counter.copy()
        elif verb == "rollback" and own:
            box.rollback(checkpoint := chance.choice(own))
            state, counter = "running", checkpoints[checkpoint].copy()
        elif verb == "fork" and len(models) < 3:
            models[box.fork()[0]] = "running", counter.copy()
        elif verb == "create" and checkpoints and len(models) < 3:
            checkpoint = chance.choice(list(checkpoints))
            models[stack.client.create(checkpoint=checkpoint)] = (
                "running",
                checkpoints[checkpoint].copy(),
            )
        elif verb == "forget" and checkpoints:
            stack.client.checkpoints.delete(checkpoint := chance.choice(list(checkpoints)))
            del checkpoints[checkpoint]
        elif verb == "evict":
            stack.drop_snapshots_from_the_node()
        models[box] = state, counter
        assert box.refresh().state == state
        if verb == "delete" and len(models) > 1:
            box.delete()
            del models[box]
    assert set(stack.client.checkpoints.list()) == set(checkpoints)
    for box, (_, counter) in models.items():
        with box:
            counter.step(box)
