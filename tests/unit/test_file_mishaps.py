"""Calls about files that are cut off, repeated or lied to, against the agent running natively."""

import asyncio
import itertools
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from skerry import _sources, errors
from skerry.v1 import file_pb2 as pb
from skerry_dataplane import jobs as node_jobs
from skerry_guest.agent import acting, entries, jobs, watching
from skerry_guest.stepping import Batch
from tests.support.native_files import native_files, refusal, until
from tests.support.trees import plant, survey


def give_up_privileges(*_):
    """Even if root runs the tests, this thread is then held to the modes of its own files."""
    header = struct.pack("Ii", acting._CAPABILITIES_VERSION, 0)
    acting.call_libc("syscall", acting._CAPSET, header, bytes(24))


@pytest.fixture
async def native(monkeypatch):
    monkeypatch.setattr(acting, "become", give_up_privileges)
    async with native_files() as native:
        yield native


@pytest.fixture
def files(native):
    return native.files


def modes(top):
    return {str(each.relative_to(top)): each.lstat().st_mode for each in (top, *top.rglob("*"))}


@pytest.mark.parametrize("how", [("rb", 0), ("rb", -1), ("r", -1)])
async def test_a_pause_in_a_non_blocking_pipe_is_not_its_end(files, tmp_path, how):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.write(writer, b"half")
    with os.fdopen(reader, *how) as pipe:

        def read(size):
            nonlocal writer
            if not (item := pipe.read(size)) and writer:
                os.write(writer, b" and half")
                writer = os.close(writer)
            return item

        await files.write(tmp_path / "file", SimpleNamespace(read=read, fileno=pipe.fileno))
    assert (tmp_path / "file").read_text() == "half and half"


async def test_what_a_pipe_holds_is_taken_without_waiting_for_more(native):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as pipe, os.fdopen(writer, "wb", 0) as other_end:
        other_end.write(b"line\n")
        async with asyncio.timeout(30):
            assert await anext(_sources.items(native.transport, pipe)) == b"line\n"


async def test_a_write_keeps_the_owner_that_it_finds_and_a_copy_does_not(
    files, tmp_path, monkeypatch
):
    given_away = []
    monkeypatch.setattr(os, "fchown", lambda *call: given_away.append(call))
    monkeypatch.setattr(acting, "override_permissions", lambda: None)
    for name in "ab":
        (tmp_path / name).write_text(name)
    await files.upload(tmp_path / "a", tmp_path / "b", override_permissions=True)
    assert ((tmp_path / "b").read_text(), given_away) == ("a", [])
    await files.write(tmp_path / "b", "again")
    assert len(given_away) == 1


@pytest.mark.parametrize("direction", ["upload", "download"])
async def test_a_copy_can_be_repeated_over_its_own_read_only_folder(native, tmp_path, direction):
    source, copy = plant(tmp_path / "a"), getattr(native.blocking, direction)
    with ThreadPoolExecutor(1, initializer=give_up_privileges) as user:

        def copy_again():
            return asyncio.wrap_future(user.submit(copy, source, tmp_path / "b"))

        await copy_again()
        (source / "src/deep/er/file").write_text("changed")
        await copy_again()
        assert modes(tmp_path / "b") == modes(source)
        assert survey(tmp_path / "b/src/deep") == survey(source / "src/deep")
        # No copy made this one read-only.
        (tmp_path / "b/src").chmod(0o555)
        with pytest.raises((PermissionError, errors.PermissionDeniedError)):
            await copy_again()


@pytest.mark.parametrize("direction", ["upload", "download"])
async def test_a_copy_that_is_cut_and_repeated_gives_folders_their_modes(
    native, files, tmp_path, direction
):
    source, copy = tmp_path / "a", getattr(files, direction)
    (source / "inner").mkdir(parents=True)
    (source / "inner/large").write_bytes(bytes(30 * _sources.CHUNK_BYTES))
    source.chmod(0o777)
    (source / "inner").chmod(0o555)

    def interrupt(_):
        if (tmp_path / "b/inner").exists():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await copy(source, tmp_path / "b", on_progress=interrupt)
    await until(lambda: not native.machine.jobs._running)
    assert set(modes(tmp_path / "b")) == {".", "inner"}
    await copy(source, tmp_path / "b")
    assert modes(tmp_path / "b") == modes(source)


async def test_the_end_of_a_stalled_read_outlasts_other_calls_and_a_cut(
    native, files, tmp_path, monkeypatch
):
    monkeypatch.setattr(jobs, "_MAX_FINISHED", 0)
    agent, content = native.machine.jobs, os.urandom(150 << 10)
    (tmp_path / "file").write_bytes(content)
    options = {"offset": 0, "length": None}
    read = {"work": "read", "path": "file", "cwd": str(tmp_path), "user": "", "options": options}
    read |= {"root": "", "override": False}
    async with node_jobs.running(native.machine, "stalled") as job:
        parts, rest = [await job.begin(read)], job.pull()
        parts.append(await anext(rest))
        await until(lambda: not agent._running)
        await files.stat(tmp_path)
        monkeypatch.setattr(jobs, "MAX_RUNNING", 1)
        assert await refusal(files.stat(tmp_path)) == "TOO_MANY_FILE_CALLS"
        native.machine.cut_connections()
        job._connection = None
        parts += [part async for part in rest]
    assert b"".join(part.payload for part in parts) == content
    await until(lambda: not agent._by_id)
    assert await files.exists(tmp_path)


async def test_reads_do_not_make_a_sandbox_forget_a_change(native, files, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_MAX_FINISHED_BYTES", 0)
    request = pb.MakeFolderRequest(path=str(tmp_path / "made"), request_id="once")
    answer = await native.transport.call("MakeFolder", request)
    await files.read("/proc/version", length=5)
    assert await native.transport.call("MakeFolder", request) == answer


def list_endlessly(monkeypatch, per_page, names):
    def list_page(path, after, count):
        page = Batch()
        for _ in range(per_page):
            page.add(entries.describe(path).header["file"])
        return page.frame(after=next(names))

    monkeypatch.setattr(entries, "list_page", list_page)


@pytest.mark.parametrize(("per_page", "names"), [(0, "abc"), (1, "aaa"), (1, "aba"), (11, "abc")])
async def test_a_listing_must_advance(files, monkeypatch, per_page, names):
    list_endlessly(monkeypatch, per_page, iter(names))
    assert await refusal(files.list("/", limit=10)) == "AGENT_FAILED"


@pytest.mark.parametrize(("bound", "limit"), [("MAX_LISTED", None), ("MAX_READ_BYTES", 10**9)])
async def test_a_listing_has_an_end(files, monkeypatch, bound, limit):
    list_endlessly(monkeypatch, 20, (f"{number:09}" for number in itertools.count()))
    monkeypatch.setattr(f"skerry.files.{bound}", 100)
    assert await refusal(files.list("/", limit=limit)) == "FOLDER_TOO_LARGE"


async def test_a_page_whose_names_all_vanish_is_filled_from_the_next(files, tmp_path, monkeypatch):
    for name in "abcdef":
        (tmp_path / name).mkdir()
    lstat = Path.lstat
    monkeypatch.setattr(
        Path, "lstat", lambda path: lstat(path / "gone" if path.name in {*"abcd"} else path)
    )
    assert [each.name for each in await files.list(tmp_path, limit=1)] == ["e"]


def test_one_event_may_tell_of_two_changes(tmp_path):
    watcher = watching.Watcher(tmp_path, recursive=False)
    watcher.close()
    # As when a user truncates a set-user-id file.
    watcher._read = lambda _: [(watcher._top_id, watching._MODIFY | watching._ATTRIB, 0, "file")]
    assert [event["kind"] for event in watcher.events(0)] == ["written", "attributes"]


@pytest.mark.parametrize("is_made_again", [False, True])
async def test_a_watch_ends_though_its_folder_is_in_use(
    files, tmp_path, monkeypatch, is_made_again
):
    monkeypatch.setattr(watching, "WAIT_MILLISECONDS", 20)
    (top := tmp_path / "top").mkdir()
    with subprocess.Popen(["cat"], cwd=top, stdin=subprocess.PIPE):
        async with await files.watch(top, timeout=30) as watch:
            top.rmdir()
            if is_made_again:
                top.mkdir()
            assert [(each.kind, each.path) async for each in watch] == [("removed", str(top))]


async def test_a_move_goes_inside_a_destination_that_can_only_be_a_folder(files, tmp_path):
    (path := tmp_path / "file").write_text("x")
    for destination, folder in [("new/", "new"), ("other/.", "other"), ("new//", "new")]:
        path = (await files.move(path, f"{tmp_path}/{destination}")).path
        assert path == f"{tmp_path}/{folder}/file"
    assert await refusal(files.move(f"{tmp_path}/new/.", f"{tmp_path}/to/")) == "INVALID_ARGUMENT"
    assert set(survey(tmp_path)) == {"new", "new/file", "other"}
