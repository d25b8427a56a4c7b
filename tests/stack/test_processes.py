"""Commands that outlive their client, and a guest that runs out of things."""

import asyncio
import signal

import pytest

from skerry import Client, errors
from skerry.v1 import process_pb2, process_pb2_grpc
from skerry_guest.agent.output import RETAINED_BYTES
from tests.support.waiting import eventually

FLOOD_BYTES = RETAINED_BYTES + (1 << 20)


def read(process, **options):
    return b"".join(piece.data for piece in process.output(**options))


def test_a_new_client_picks_a_detached_command_up_where_another_left_it(stack, sandbox):
    with Client(*stack.credentials) as first:
        process = first.get(sandbox.id).start("echo ready; cat; exit 7", detached=True, user="user")
        assert next(process.output()).data == b"ready\n"
        process.write("one\n")
        id, offset = process.id, process.offset
    (listed,) = sandbox.processes.list()
    assert (listed.id, listed.user, listed.cwd, listed.exit) == (id, "user", "/home/user", None)
    assert listed.argv == ["/bin/bash", "-c", "echo ready; cat; exit 7"]
    again = sandbox.processes.attach(id, offset=offset)
    assert again.wait(timeout=0.1) is None
    again.write("two\n")
    again.close_stdin()
    assert again.wait().exit_code == 7
    assert read(again) == b"one\ntwo\n"
    assert read(sandbox.processes.attach(id, offset=-2)) == b"o\n"
    assert sandbox.processes.list() == []
    assert sandbox.processes.list(show_ended=True)[-1].exit == again.exit


def test_with_no_reader_it_runs_on_and_the_gap_is_reported(sandbox):
    process = sandbox.start(f"head -c {FLOOD_BYTES} /dev/zero; printf end", detached=True)
    # A place that was held for a reader would be held for 30 s.
    assert process.wait(timeout=25).exit_code == 0
    kept_from = process.info().retained_offset
    with pytest.raises(errors.DataLossError, match=f"^{kept_from} bytes"):
        read(process)
    rest = read(process)
    assert rest.endswith(b"\0end")
    assert kept_from + len(rest) == FLOOD_BYTES + 3
    assert RETAINED_BYTES // 2 < len(rest) <= RETAINED_BYTES


def test_waiting_does_not_hang_on_output_that_nobody_reads(sandbox):
    process = sandbox.start(["head", "-c", "200M", "/dev/zero"])
    assert process.wait().exit_code == 0


async def test_several_readers_each_get_everything(stack, sandbox):
    async def whole(reader, begun):
        size = 0
        async for piece in reader.output():
            assert piece.offset == size
            size += len(piece.data)
            begun.set()
        return size

    async with stack.async_client() as client:
        same = await client.get(sandbox.id)
        line = f"printf x; read -r; head -c {FLOOD_BYTES} /dev/zero"
        process = await same.start(line, detached=True, name="shared")
        begun = [asyncio.Event(), asyncio.Event()]
        readers = [await same.processes.attach("shared") for _ in begun]
        sizes = asyncio.gather(*map(whole, readers, begun))
        await asyncio.gather(*(each.wait() for each in begun))
        await process.write("\n")
        assert await sizes == [FLOOD_BYTES + 1] * 2


def test_a_wait_outlasts_a_checkpoint_and_lists_come_in_pages(stack, sandbox):
    started = [sandbox.start(["cat"], detached=True) for _ in range(3)]
    with stack.channel() as channel:
        api, listed, token = process_pb2_grpc.ProcessServiceStub(channel), [], ""
        for size in (2, 1):
            request = process_pb2.ListProcessesRequest(
                sandbox=sandbox.id, page_size=2, page_token=token
            )
            page = api.ListProcesses(request, metadata=stack.metadata)
            assert len(page.processes) == size
            listed, token = [*listed, *page.processes], page.next_page_token
        assert ([each.id for each in listed], token) == ([each.id for each in started], "")
        request = process_pb2.WaitProcessRequest(sandbox=sandbox.id, process=started[0].id)
        waiting = api.WaitProcess.future(request, metadata=stack.metadata)
        stack.client.checkpoints.delete(sandbox.checkpoint())
        for process in started:
            process.kill()
        assert waiting.result().exit.signal == signal.SIGKILL


def test_mistakes_are_named(sandbox):
    process = sandbox.start(["cat"], name="only", detached=True)
    for mistake, reason in (
        (lambda: sandbox.start(["cat"], name="only"), "NAME_TAKEN"),
        (lambda: sandbox.start(["cat"], name="two words"), "INVALID_ARGUMENT"),
        (lambda: sandbox.start(["cat"], terminal=(80, 70_000)), "OUT_OF_LIMITS"),
        (lambda: sandbox.start(["no-such-program"], detached=True), "PROGRAM_NOT_FOUND"),
        (lambda: sandbox.processes.attach("absent"), "PROCESS_NOT_FOUND"),
        (lambda: sandbox.processes.attach("../x"), "MALFORMED_ID"),
        (lambda: sandbox.processes.attach("only", offset=1), "OFFSET_OUT_OF_RANGE"),
        (lambda: process.resize(80, 24), "NO_TERMINAL"),
    ):
        with pytest.raises(errors.SkerryError) as error:
            mistake()
        assert error.value.reason == reason
    process.kill()
    process.wait()
    assert sandbox.start(["true"], name="only").id == sandbox.processes.get("only").id


def test_a_group_may_follow_the_user(sandbox):
    assert sandbox.run("id -u; id -G", user="user:sudo").stdout == "1000\n27\n"


def test_orphans_are_reaped(sandbox):
    pid = int(sandbox.run("sleep 600 & echo $!").stdout)
    assert sandbox.run(f"grep PPid /proc/{pid}/status; kill {pid}").stdout == "PPid:\t1\n"
    eventually(lambda: sandbox.run(f"test -e /proc/{pid}").exit_code == 1)


def test_from_the_command_line(stack, sandbox):
    line = "echo out; echo err >&2; read -r word; echo $word; exec sleep 600"
    id = stack.ok("exec", "-d", "--name", "job", "-s", sandbox.id, "--", line).strip()
    assert stack.ok("ps", sandbox.id).splitlines()[1].split()[:2] == [id, "job"]
    eventually(lambda: sandbox.processes.get(id).output_bytes == 8)
    with stack.spawn("attach", sandbox.id, "job", "--offset", "8") as attached:
        attached.stdin.write(b"typed\n")
        attached.stdin.close()
        assert attached.stdout.readline() == b"typed\n"
        logs = stack.skerry("logs", sandbox.id, id)
        assert (logs.stdout, logs.stderr, logs.returncode) == (b"out\ntyped\n", b"err\n", 0)
        assert "running" in stack.complaint("wait", sandbox.id, id, "--timeout", "0", status=124)
        stack.ok("kill", sandbox.id, "job")
    assert attached.returncode == stack.skerry("wait", sandbox.id, id).returncode == 143
    flood = sandbox.start(f"head -c {FLOOD_BYTES} /dev/zero", detached=True)
    flood.wait()
    logs = stack.skerry("logs", "--follow", sandbox.id, flood.id)
    assert logs.stderr.startswith(b"skerry: %d bytes" % (FLOOD_BYTES - len(logs.stdout)))


def test_the_agent_outlasts_a_guest_with_no_memory(sandbox):
    bystander = sandbox.start(["cat"])
    hog = sandbox.run(["tail", "/dev/zero"])
    assert hog.signal == signal.SIGKILL, hog.stderr
    assert "Out of memory: Killed process" in sandbox.run("dmesg | tail -5").stdout
    assert bystander.communicate("still here").stdout == "still here"


def test_the_agent_outlasts_a_guest_with_no_pids(sandbox):
    """The limit is lowered, as an emulated guest takes a minute to reach the real one."""
    limit = "/sys/fs/cgroup/skerry/pids.max"
    usual = int(sandbox.run(["cat", limit]).stdout)
    assert 1024 < usual < 1536
    bomb = sandbox.start(f"echo 20 >{limit}; while :; do sleep 600 & done", detached=True)
    assert b"fork" in next(bomb.output()).data
    with pytest.raises(errors.ResourceExhaustedError, match="process ids") as error:
        sandbox.run(["true"])
    assert error.value.reason == "GUEST_EXHAUSTED"
    assert [each.id for each in sandbox.processes.list()] == [bomb.id]
    bomb.kill()
    assert bomb.wait().signal == signal.SIGKILL
    assert sandbox.run(f"echo {usual} >{limit}").exit_code == 0


def test_the_agent_outlasts_a_full_disk(sandbox):
    fill = "fallocate -l 9G /full; cat /dev/zero >/rest"
    assert "No space left" in sandbox.run(fill).stderr.splitlines()[-1]
    assert sandbox.run(["echo", "alive"], terminal=(80, 24)).stdout == "alive\r\n"
    assert sandbox.run("rm /full /rest && echo room >/rest").exit_code == 0
