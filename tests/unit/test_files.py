"""Calls about files, against the agent's code running natively."""

import asyncio
import itertools
import os
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import _paths
from skerry.v1 import file_pb2 as pb
from skerry_dataplane import jobs as node_jobs
from skerry_guest.agent import jobs
from skerry_guest.stepping import Batch
from tests.support.native_files import native_files, refusal, until
from tests.support.trees import plant, survey

NOISE = random.Random(0).randbytes(9 << 20)


@pytest.fixture
async def native(monkeypatch, caplog):
    # Whoever runs the tests stands in for root.
    monkeypatch.setattr("skerry_guest.agent.acting.become", lambda account: None)
    async with native_files() as native:
        yield native
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def files(native):
    return native.files


def held_below(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder))]


@given(st.binary().filter(lambda name: b"\0" not in name))
def test_any_name_survives_a_message(name):
    sent = pb.FileInfo.FromString(pb.FileInfo(path=_paths.to_wire(name)).SerializeToString())
    assert os.fsencode(_paths.from_wire(sent.path)) == name


async def test_transfers_lose_and_repeat_nothing_however_often_they_are_cut(
    native, files, tmp_path, monkeypatch
):
    frames, receive = itertools.count(), node_jobs.receive

    async def cutting(connection):
        if next(frames) % 3 == 0:
            native.machine.cut_connections()
            raise ConnectionResetError
        return await receive(connection)

    monkeypatch.setattr(node_jobs, "receive", cutting)
    await files.write(tmp_path / "file", NOISE)
    assert (tmp_path / "file").read_bytes() == await files.read(tmp_path / "file") == NOISE
    await files.upload(plant(tmp_path / "a"), tmp_path / "b")
    await files.download(tmp_path / "b", tmp_path / "c")
    assert survey(tmp_path / "a") == survey(tmp_path / "b") == survey(tmp_path / "c")
    assert next(frames) > 20


async def test_many_transfers_at_once_get_small_steps_and_arrive_whole(files, tmp_path):
    (tmp_path / "file").write_bytes(NOISE * 4)
    readers = [files.stream(tmp_path / "file") for _ in range(6)]
    assert [len(await anext(reader)) >> 10 for reader in readers] == [1024] * 4 + [64] * 2
    await files.write(tmp_path / "written", NOISE[:-1])
    assert await files.read(tmp_path / "written") == NOISE[:-1]
    await files.upload(plant(tmp_path / "a"), tmp_path / "b")
    await files.download(tmp_path / "b", tmp_path / "c")
    assert survey(tmp_path / "a") == survey(tmp_path / "c")
    for reader in readers:
        await reader.aclose()
    await until(lambda: not held_below(tmp_path))


async def test_a_file_with_content_and_no_size_is_downloaded(files, tmp_path):
    await files.download("/proc/version", f"{tmp_path}/")
    assert (tmp_path / "version").read_text().startswith("Linux")


async def test_a_stalled_caller_keeps_its_transfer_and_a_vanished_node_does_not(
    native, files, tmp_path, monkeypatch
):
    monkeypatch.setattr(node_jobs, "KEPT_SECONDS", 0.04)
    agent, postponed = native.machine.jobs, []

    async def keep(request, connection):
        job = agent._by_id.get(request.header["job"])
        expiry = job and job.expiry
        await agent.keep(request, connection)
        if expiry and expiry.cancelled() and job.expiry.when() > expiry.when():
            postponed.append(request.header["job"])

    async def stalling():
        yield NOISE
        postponed.clear()
        await until(lambda: len(postponed) > 5)
        assert held_below(tmp_path)
        # The node says no more, and the time that its last word bought runs out.
        monkeypatch.setattr(node_jobs, "tell", lambda *_: asyncio.sleep(0))
        monkeypatch.setattr(jobs, "KEPT_SECONDS", 0)
        agent._renew(postponed[0])
        await until(lambda: not held_below(tmp_path))
        yield NOISE

    native.machine.calls["keep_job"] = keep
    assert await refusal(files.write(tmp_path / "file", stalling())) == "TRANSFER_LOST"
    assert list(tmp_path.iterdir()) == []


async def test_a_write_follows_a_link_and_keeps_the_mode(native, files, tmp_path):
    (tmp_path / "link").symlink_to("real")
    await files.write(tmp_path / "link", "one", mode=0o750)
    await asyncio.to_thread(native.blocking.write, tmp_path / "link", ["t", b"wo"])
    assert (await files.stat(tmp_path / "link")).link_target == "real"
    assert (await files.stat(tmp_path / "link", follow_links=True)).mode == 0o750
    assert (tmp_path / "real").read_text() == "two"


async def test_mistakes_are_refused_by_name(files, tmp_path):
    file, folder = tmp_path / "file", tmp_path / "folder"
    await files.write(file, "x")
    await files.write(folder / "inner", "x")
    (tmp_path / "loop").symlink_to("loop")
    for reason, work in [
        ("FILE_NOT_FOUND", files.read(tmp_path / "missing")),
        ("FILE_NOT_FOUND", files.move(tmp_path / "missing", tmp_path / "made/to")),
        ("FILE_NOT_FOUND", files.remove(tmp_path / "missing")),
        ("FILE_NOT_FOUND", files.watch(tmp_path / "missing")),
        ("FILE_NOT_FOUND", files.download(tmp_path / "missing", tmp_path / "made/to")),
        ("NOT_A_FILE", files.read(folder)),
        ("NOT_A_FILE", files.write(folder, "x")),
        ("NOT_A_FILE", files.write("/.", "x")),
        ("NOT_A_FILE", files.upload(file, folder)),
        ("NOT_A_FOLDER", files.list(file)),
        ("NOT_A_FOLDER", files.watch(file)),
        ("NOT_A_FOLDER", files.write(file / "below", "x")),
        ("NOT_A_FOLDER", files.upload(folder, file)),
        ("FILE_EXISTS", files.mkdir(file)),
        ("FILE_EXISTS", files.mkdir(folder, exist_ok=False)),
        ("FILE_EXISTS", files.move(file, folder)),
        ("FOLDER_NOT_EMPTY", files.remove(folder)),
        ("GUEST_ERROR", files.write(tmp_path / "loop", "x")),
        ("INVALID_ARGUMENT", files.move(folder, folder / "made/in")),
        ("INVALID_ARGUMENT", files.remove(f"{folder}/.", recursive=True)),
        ("INVALID_ARGUMENT", files.read("")),
        ("INVALID_ARGUMENT", files.read("a\0ff")),
        ("INVALID_ARGUMENT", files.write(f"{tmp_path}/made/", "x")),
        ("INVALID_ARGUMENT", files.write(file, 5)),
        ("OUT_OF_LIMITS", files.read("a" * 4096)),
        ("OUT_OF_LIMITS", files.write(tmp_path / ("a" * 256), "x")),
        ("OUT_OF_LIMITS", files.write(file, "y", mode=0o10000)),
        ("OUT_OF_LIMITS", files.read(file, offset=-1)),
    ]:
        assert await refusal(work) == reason
    assert set(survey(tmp_path)) == {"file", "folder", "folder/inner", "loop"}
    assert file.read_text() == "x"


async def test_pages_are_not_shifted_by_changes_between_them(native, files, tmp_path):
    names = [f"{number:04}" for number in range(1500)]
    for name in names:
        # So long that a page is cut by its size.
        (tmp_path / name).symlink_to("t" * 2000)
    assert [each.name for each in await files.list(tmp_path)] == names
    request = pb.ListFilesRequest(path=str(tmp_path), page_size=2)
    request.page_token = (await native.transport.call("ListFiles", request)).next_page_token
    await files.remove(tmp_path / "0000")
    assert (await native.transport.call("ListFiles", request)).files[0].path.endswith("/0002")
    request.path = "/"
    assert await refusal(native.transport.call("ListFiles", request)) == "BAD_PAGE_TOKEN"


async def test_a_repeated_change_happens_once(native, tmp_path):
    (tmp_path / "from").write_text("first")
    paths = {"path": str(tmp_path / "from"), "destination": str(tmp_path / "to")}
    request = pb.MoveFileRequest(**paths, request_id="once")
    answer = await native.transport.call("MoveFile", request)
    (tmp_path / "from").write_text("second")
    assert await native.transport.call("MoveFile", request) == answer
    assert (tmp_path / "to").read_text() == "first"


async def test_a_recursive_watch_follows_folders_that_are_made_and_moved(files, tmp_path):
    top = tmp_path / "top"
    (top / "old").mkdir(parents=True)

    async def sees(*expected):
        for kind, name in expected:
            event = await anext(watch)
            assert (event.kind, event.path) == (kind, str(top / name))
        return event

    async with await files.watch(top, recursive=True) as watch:
        await files.write(top / "old/a", "1")
        await sees(("created", "old/a"), ("attributes", "old/a"), ("written", "old/a"))
        await files.write(top / "old/a", "2")
        await sees(("written", "old/a"))
        (tmp_path / "outside/inner").mkdir(parents=True)
        (tmp_path / "outside").rename(top / "new")
        await sees(("created", "new"), ("created", "new/inner"))
        (top / "new").rename(top / "old/moved")
        assert (await sees(("moved", "old/moved"))).old_path == str(top / "new")
        (top / "old/moved/inner/b").mkdir()
        assert (await sees(("created", "old/moved/inner/b"))).is_folder
        (top / "old/a").chmod(0o600)
        await sees(("attributes", "old/a"))
        (top / "old").rename(tmp_path / "away")
        await sees(("removed", "old"))
        (tmp_path / "away/unseen").touch()
        top.rmdir()
        await sees(("removed", ""))
        assert [event async for event in watch] == []


async def test_a_blocking_watch_can_be_given_a_timeout(native, tmp_path):
    def wait():
        with native.blocking.watch(tmp_path, timeout=0.2) as watch:
            next(watch)

    assert await refusal(asyncio.to_thread(wait)) == "DEADLINE_EXCEEDED"


async def test_a_watch_that_falls_behind_says_so(files, tmp_path):
    queued = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    for name in "ab":
        (tmp_path / name).touch()
    async with await files.watch(tmp_path) as watch:
        # The loop stands still meanwhile, so nothing is taken from the kernel's queue.
        for number in range(queued + 10_000):
            os.utime(tmp_path / "ab"[number % 2])
        assert await anext(event async for event in watch if event.kind == "overflow")


async def test_calls_beyond_the_limit_are_refused(files, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_RUNNING", 0)
    assert await refusal(files.stat(tmp_path)) == "TOO_MANY_FILE_CALLS"


FOLDER = {"type": "folder", "mode": 0o755, "modified_ns": 0, "size": 0, "path": ""}
FILE = FOLDER | {"type": "file"}


@pytest.mark.parametrize(
    "items",
    [
        [FOLDER | {"type": ["folder"]}],
        [FOLDER | {"mode": 0o10000}],
        [FOLDER | {"modified_ns": "now"}],
        [FOLDER, FILE | {"path": "a\0"}],
        [FOLDER, FILE | {"path": "\ud800"}],
        [FOLDER, FILE | {"path": "a" * 5000}],
        [FOLDER, FILE | {"path": "a", "size": 1}],
        [FOLDER, FILE | {"path": "../a"}],
        [FOLDER, FILE | {"path": "a", "continues": True}],
        [FOLDER] * 1001,
        [],
    ],
)
async def test_the_node_passes_on_no_nonsense_from_a_guest(native, tmp_path, items):
    async def lie(request, connection):
        batch = Batch()
        for item in items:
            batch.add(item)
        frame = batch.frame(total=0, done=True)
        await connection.send(frame.header, frame.payload)

    async def download():
        request = pb.DownloadFilesRequest(path="/")
        return [each async for each in native.transport.stream("DownloadFiles", request)]

    native.machine.calls["job"] = lie
    assert await refusal(download()) == "AGENT_FAILED"
