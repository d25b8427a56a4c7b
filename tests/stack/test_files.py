"""Files, through every service and a real guest."""

import asyncio
import hashlib
import io
import os
import random

import grpc
import pytest

from skerry import errors
from skerry.v1 import file_pb2, file_pb2_grpc
from tests.support.waiting import eventually

MIB = 1 << 20
NOISE = random.Random(0).randbytes(4 * MIB + 1)


def refusal(call, *arguments, **options):
    with pytest.raises(errors.SkerryError) as caught:
        call(*arguments, **options)
    return caught.value.reason


def drafts(sandbox):
    """Files that the agent holds open and that have no name."""
    return sandbox.run("ls -l /proc/1/fd | grep deleted").stdout


def test_what_is_written_is_read_back_and_seen_by_commands(sandbox):
    files = sandbox.files
    info = files.write("notes/a.txt", "héllo\n")
    assert (info.path, info.size_bytes, info.mode) == ("/root/notes/a.txt", 7, 0o644)
    assert sandbox.run("cat notes/a.txt").stdout == files.read_text("~/notes/a.txt") == "héllo\n"

    files.write("/tmp/big", io.BytesIO(NOISE[: 3 * MIB]), mode=0o600)
    assert files.read("/tmp/big") == NOISE[: 3 * MIB]
    assert files.read("/tmp/big", offset=MIB - 1, length=3) == NOISE[MIB - 1 : MIB + 2]
    assert files.write("/tmp/big", iter([b"one ", "two"])).mode == 0o600
    assert files.read("/tmp/big") == b"one two"
    assert files.write("/tmp/big", b"").size_bytes == len(files.read("/tmp/big")) == 0
    assert b"MemTotal" in files.read("/proc/meminfo")


def test_a_user_gets_the_kernels_answer_and_the_agent_stays_root(sandbox, tmp_path):
    files = sandbox.files
    sandbox.run(
        "mkdir -m 777 /tmp/open; cd /tmp/open; echo a >roots; echo b >secret; chmod 600 secret;"
        "echo crew:x:777:user >>/etc/group; echo c >shared; chgrp 777 shared; chmod 640 shared"
    )
    mine = files.write("mine", "x", user="user")
    assert (mine.path, mine.owner, mine.group) == ("/home/user/mine", "user", "user")
    assert files.read("/tmp/open/shared", user="user") == b"c\n"
    assert refusal(files.read, "/tmp/open/secret", user="user") == "FILE_ACCESS_DENIED"
    assert refusal(files.write, "/tmp/open/roots", "x", user="user") == "FILE_ACCESS_DENIED"
    assert refusal(files.write, "/etc/new", "x", user="user") == "FILE_ACCESS_DENIED"
    assert refusal(files.remove, "/etc/passwd", user="user") == "FILE_ACCESS_DENIED"
    assert refusal(files.stat, "/", user="nobody-here") == "USER_NOT_FOUND"
    (tmp_path / "file").touch()
    assert refusal(files.upload, tmp_path, "/app", user="user") == "FILE_ACCESS_DENIED"
    files.upload(tmp_path, "/app", user="user", override_permissions=True)
    assert files.stat("/app").owner == files.stat("/app/file").owner == "user"
    assert files.write(mine.path, "by root").owner == "user"
    assert sandbox.run("id -u; id -G").stdout == "0\n0\n"


def test_a_write_that_does_not_finish_leaves_the_old_file_and_nothing_else(stack, sandbox):
    sandbox.files.write("/tmp/keep/file", "old")

    def failing():
        yield NOISE[: 2 * MIB]
        eventually(lambda: drafts(sandbox))
        raise KeyError("the source broke")

    with pytest.raises(KeyError):
        sandbox.files.write("/tmp/keep/file", failing())
    unfinished = file_pb2.WriteFileRequest(sandbox=sandbox.id, path="/tmp/keep/a/b", data=b"new")
    with stack.channel() as channel, pytest.raises(grpc.RpcError, match="without `finish`"):
        file_pb2_grpc.FileServiceStub(channel).WriteFile(
            iter([unfinished]), metadata=stack.metadata
        )
    eventually(lambda: not drafts(sandbox))
    assert sandbox.run("cd /tmp/keep; ls -A; cat file").stdout == "file\nold"


def test_a_stream_of_nothing_or_of_nonsense_is_refused(stack, sandbox):
    first = file_pb2.WriteFileRequest(sandbox=sandbox.id, path="/tmp/never").SerializeToString()
    with stack.channel() as channel:
        write = channel.stream_unary("/skerry.v1.FileService/WriteFile")
        for requests in ([], [b"\xff"], [first, b"\xff"]):
            with pytest.raises(grpc.RpcError) as caught:
                write(iter(requests), metadata=stack.metadata)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_an_error_in_the_middle_of_a_stream_is_the_one_that_is_raised(stack, sandbox):
    sandbox.run("mkdir /tmp/small; mount -t tmpfs -o size=1m none /tmp/small")
    endless = iter(lambda: NOISE[:MIB], None)
    assert refusal(sandbox.files.write, "/tmp/small/a", endless) == "SANDBOX_DISK_FULL"
    async with stack.async_client() as client:
        files = (await client.get(sandbox.id)).files
        for path, reason in [("/tmp/small/a", "SANDBOX_DISK_FULL"), ("/tmp", "NOT_A_FILE")] * 4:
            with pytest.raises(errors.SkerryError) as caught:
                await files.write(path, NOISE * 8)
            assert caught.value.reason == reason
        assert await files.list("/tmp/small") == []


async def test_callers_may_leave_in_the_middle_of_any_stream(stack, sandbox, tmp_path):
    """The stack's teardown fails if that put a traceback in a log."""
    sandbox.run("mkdir /tmp/leave; truncate -s 1G /tmp/leave/sparse")
    async with stack.async_client() as client:
        files = (await client.get(sandbox.id)).files
        begun = asyncio.Event()

        async def stalling():
            yield NOISE[: 2 * MIB]
            await asyncio.to_thread(eventually, lambda: drafts(sandbox))
            begun.set()
            await asyncio.Future()

        for work in (
            files.write("/tmp/leave/new", stalling()),
            files.download("/tmp/leave", tmp_path, on_progress=lambda _: begun.set()),
        ):
            begun.clear()
            task = asyncio.create_task(work)
            await begun.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        chunks = files.stream("/tmp/leave/sparse")
        await anext(chunks)
        await chunks.aclose()
        await (await files.watch("/tmp/leave")).close()
    held = "ls -l /proc/1/fd | grep -e /tmp/leave -e inotify"
    eventually(lambda: not sandbox.run(held).stdout, seconds=30)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_a_checkpoint_in_the_middle_of_a_write_a_read_and_a_watch_loses_nothing(sandbox):
    files = sandbox.files
    files.mkdir("/tmp/cut")

    def interrupted():
        yield NOISE[: 2 * MIB]
        eventually(lambda: drafts(sandbox))
        sandbox.checkpoint()
        yield NOISE[2 * MIB :]

    with files.watch("/tmp/cut") as watch:
        files.write("/tmp/cut/file", interrupted())
        assert [next(watch).kind for _ in range(3)] == ["created", "attributes", "written"]

    # Larger than every buffer on the way, so that the guest is still reading at the cut.
    sandbox.run("cd /tmp/cut; truncate -s 40M long; cat file >>long")
    chunks = files.stream("/tmp/cut/long")
    digest = hashlib.sha256(next(chunks))
    files.write("/tmp/cut/long", "a reader keeps the file that it opened")
    sandbox.checkpoint()
    for chunk in chunks:
        digest.update(chunk)
    assert digest.digest() == hashlib.sha256(bytes(40 * MIB) + NOISE).digest()


def test_a_read_goes_on_when_the_data_plane_is_killed(stack, sandbox):
    sandbox.files.write("/tmp/tail", NOISE[:MIB])
    sandbox.run("cd /tmp; truncate -s 40M long; cat tail >>long")
    chunks = sandbox.files.stream("/tmp/long")
    first = next(chunks)
    stack.kill("dataplane")
    assert hash(first + b"".join(chunks)) == hash(bytes(40 * MIB) + NOISE[:MIB])
    stack.wait_until_well()


def test_a_write_wakes_a_paused_sandbox(sandbox):
    sandbox.pause()
    sandbox.files.write("/tmp/woken", iter([NOISE[:MIB], b"end"]))
    assert sandbox.files.read("/tmp/woken", offset=MIB) == b"end"


def test_any_name_can_be_made_listed_moved_and_removed(sandbox):
    files = sandbox.files
    names = [b"-rf", b"a\nb", b"\xff\xfe", "é $(x)'\"\\%41".encode(), b"n" * 255]
    for name in names:
        files.write(b"/tmp/names/" + name, name)
    assert [os.fsencode(each.name) for each in files.list("/tmp/names")] == sorted(names)
    moved = files.move("/tmp/names/\udcff\udcfe", "/dev/shm/other/disk\udc80")
    assert files.read(moved.path) == b"\xff\xfe"
    assert sandbox.run("ls /dev/shm/other").stdout_bytes == b"disk\x80\n"
    assert refusal(files.remove, "/tmp/names") == "FOLDER_NOT_EMPTY"
    files.remove("/tmp/names", recursive=True)
    assert not files.exists("/tmp/names")


def test_fifos_and_devices_are_refused_and_not_waited_for(sandbox):
    files = sandbox.files
    sandbox.run("mkfifo /tmp/fifo")
    for path in ("/tmp/fifo", "/dev/zero", "/dev/tty"):
        assert files.stat(path).type == "other"
        assert refusal(files.read, path) == refusal(files.write, path, "x") == "NOT_A_FILE"


async def test_a_disk_that_stalls_holds_up_only_its_own_call(stack, sandbox):
    async with stack.async_client() as client:
        box = await client.get(sandbox.id)
        assert (await box.run("fsfreeze --freeze /")).exit_code == 0
        try:
            write = asyncio.create_task(box.files.write("/tmp/stalled", "late"))
            blocked = "grep -q '^State:.D' /proc/1/task/*/status"
            await asyncio.to_thread(eventually, lambda: sandbox.run(blocked).exit_code == 0)
            assert (await box.files.write("/dev/shm/meanwhile", "x")).size_bytes == 1
            assert not write.done()
        finally:
            await box.run("fsfreeze --unfreeze /")
        assert (await write).size_bytes == 4
