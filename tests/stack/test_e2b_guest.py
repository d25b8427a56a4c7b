"""Commands, terminals, files and git, through E2B's SDK."""

import asyncio
import io
import random

import e2b
import httpx
import pytest
from e2b import AsyncSandbox, FileType, PtySize, Sandbox

from tests.support.waiting import eventually

NOISE = random.Random(7).randbytes(3 << 20)


@pytest.fixture(scope="module")
def box(e2b_env):
    with Sandbox.create(timeout=3600) as box:
        yield box


def test_a_command_gives_its_output_and_status_as_its_user(box):
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run(
            "id -un; pwd; echo $B >&2; exit 3", user="root", cwd="/tmp", envs={"B": "b"}
        )
    assert (failed.value.stdout, failed.value.stderr) == ("root\n/tmp\n", "b\n")
    assert failed.value.exit_code == 3
    with pytest.raises(e2b.AuthenticationException, match="invalid username"):
        box.commands.run("true", user="absent")
    with pytest.raises(e2b.InvalidArgumentException, match="/absent"):
        box.commands.run("true", cwd="/absent")
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 1000", timeout=1)
    eventually(lambda: box.commands.list() == [])


def test_a_background_command_outlives_its_reader_takes_input_and_is_killed(box):
    started = box.commands.run(
        "head -c 9M /dev/zero; touch went-on; cat", background=True, stdin=True
    )
    started.disconnect()
    eventually(lambda: box.files.exists("went-on"), seconds=25)
    reader = box.commands.connect(started.pid)
    box.commands.send_stdin(started.pid, "one ")
    box.commands.stream_input(started.pid, iter([b"two ", b"three"]))
    box.commands.close_stdin(started.pid)
    assert reader.wait().stdout.lstrip("\0") == "one two three"

    sleeper = box.commands.run("sleep 1000", background=True, envs={"C": "c"})
    (listed,) = box.commands.list()
    assert (listed.pid, listed.args[-1], listed.envs) == (sleeper.pid, "sleep 1000", {"C": "c"})
    with pytest.raises(e2b.SandboxException, match="stdin=True"):
        box.commands.send_stdin(sleeper.pid, "unheard")
    assert [sleeper.kill(), sleeper.kill()] == [True, False]
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")


def test_a_terminal_is_typed_in_and_resized(box):
    terminal, shown = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=99))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 99" in b"".join(shown)


def test_files_are_written_in_every_form_and_described(box):
    files = box.files
    files.write("tree/a/packed", io.BytesIO(NOISE), gzip=True, metadata={"Kind": "noise"})
    files.write_files([{"path": 'tree/b "c"', "data": NOISE}, {"path": "tree/empty", "data": ""}])
    files.write("/etc/not-the-users", "is written all the same")
    box.commands.run("ln -s a tree/link; ln -s loop tree/loop; touch $'tree/\\xff'")
    assert files.read("tree/a/packed", "bytes") == files.read('tree/b "c"', "bytes") == NOISE
    assert [(each.path[16:], each.type) for each in files.list("tree", depth=2)] == [
        ("a", FileType.DIR),
        ("a/packed", FileType.FILE),
        ('b "c"', FileType.FILE),
        ("empty", FileType.FILE),
        ("link", FileType.SYMLINK),
        ("loop", FileType.SYMLINK),
        ("\ufffd", FileType.FILE),
    ]
    info = files.rename("tree/a/packed", "tree/moved")
    assert (info.size, info.owner, info.permissions) == (len(NOISE), "user", "-rw-r--r--")
    assert info.metadata == {"kind": "noise"}
    assert files.get_info("tree/link").symlink_target == "/home/user/tree/a"
    assert [files.make_dir("tree/new/er"), files.make_dir("tree/new/er")] == [True, False]
    for wrong in (lambda: files.make_dir("tree/empty"), lambda: files.read("tree")):
        with pytest.raises(e2b.InvalidArgumentException):
            wrong()
    files.remove("tree")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("tree/empty")


def test_a_form_that_is_cut_short_replaces_nothing(box, e2b_env):
    box.files.write("whole", "old")
    part = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="whole"\r\n\r\nne'
    headers = {"Content-Type": "multipart/form-data; boundary=cut"}
    reply = httpx.post(box.upload_url("whole"), content=part, headers=headers)
    assert (reply.status_code, box.files.read("whole")) == (400, "old")


def test_a_signed_url_opens_one_file_one_way_for_a_time(box):
    assert httpx.post(box.upload_url("page.html"), files={"file": b"<script>"}).is_success
    url = box.download_url("page.html", use_signature_expiration=600)
    reply = httpx.get(url)
    assert (reply.content, reply.headers["content-security-policy"]) == (b"<script>", "sandbox")
    for wrong in (url.replace("page.html", ".bashrc"), f"{url}&username=root"):
        assert httpx.get(wrong).status_code == 401
    assert httpx.post(url, files={"file": b"other"}).status_code == 401
    expired = httpx.get(box.download_url("page.html", use_signature_expiration=-60))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


async def test_a_folder_is_watched_by_polling_and_as_a_stream(box):
    box.files.write("watched/deep/old", "")
    streamed = asyncio.Queue()
    same = await AsyncSandbox.connect(box.sandbox_id)
    stream = await same.files.watch_dir("watched", streamed.put_nowait, recursive=True)
    polled = box.files.watch_dir("watched", recursive=True, include_entry=True)
    box.commands.run("cd watched; mv deep/old new; rm -r deep")
    expected = [("rename", "deep/old"), ("create", "new"), ("remove", "deep")]
    events = polled.get_new_events()
    assert [(each.type.value, each.name) for each in events] == expected
    assert events[1].entry.path == "/home/user/watched/new"
    events = [await streamed.get() for _ in expected]
    assert [(each.type.value, each.name) for each in events] == expected
    await stream.stop()

    box.commands.run("cd watched; mkdir d; sleep 1; mkdir d/gone; sleep 1; rm -r d; touch d")
    assert "d/gone" in [each.name for each in polled.get_new_events()]
    polled.stop()
    polled = box.files.watch_dir("watched")
    box.commands.run("cd watched; for n in $(seq 1500); do : >$n; done")
    assert len({each.name for each in polled.get_new_events()}) == 1500
    polled.stop()


def test_git_commits_and_clones(box):
    box.git.init("repository")
    box.files.write("repository/file", "tracked")
    box.git.add("repository")
    box.git.commit("repository", "First", author_name="Test", author_email="test@example.invalid")
    box.git.clone("/home/user/repository", "copy")
    assert box.git.status("copy").is_clean
    assert box.files.read("copy/file") == "tracked"


def test_a_restart_of_the_api_or_of_the_service_ends_no_command(stack, box):
    counter = box.commands.run("seq 3; read -r; seq 4 6", background=True, stdin=True, timeout=0)
    stack.kill("api")
    stack.wait_until_well()
    counter.send_stdin("\n")
    assert counter.wait().stdout.split() == list("123456")

    pid = box.commands.run("read -r; echo went on", background=True, stdin=True, timeout=0).pid
    stack.kill("e2b")
    stack.wait_until_well()
    reader = box.commands.connect(pid)
    reader.send_stdin("\n")
    assert reader.wait().stdout == "went on\n"
