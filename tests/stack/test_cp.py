"""`skerry cp`, `--copy` and `--env-file`."""

import os
import pty
from contextlib import suppress

from tests.support.trees import plant, survey


def test_a_folder_goes_in_and_comes_back_with_nothing_of_the_image_to_help(stack, tmp_path):
    source = plant(tmp_path / "repo", small_files=300)
    expected = survey(source)
    os.mkfifo(source / "fifo")
    with stack.client.create() as sandbox:
        sandbox.files.move("/usr", "/gone")
        result = stack.skerry("cp", source, f"{sandbox.id}:/tmp", "--user", "user")
        assert (result.returncode, result.stdout) == (0, b"")
        assert b"left out 'fifo'" in result.stderr
        assert sandbox.files.stat("/tmp/repo/src/deep/er/file").owner == "user"

        screen, terminal = pty.openpty()
        with stack.spawn("cp", f"{sandbox.id}:/tmp/repo", tmp_path / "back", stderr=terminal) as cp:
            os.close(terminal)
            shown = b""
            with os.fdopen(screen, "rb", buffering=0) as output, suppress(OSError):
                while True:
                    shown += output.read(65536)
    assert cp.returncode == 0
    assert b"310 files" in shown
    assert survey(tmp_path / "back") == expected


def test_files_go_inside_a_folder_and_through_pipes(stack, sandbox, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    stack.ok("cp", tmp_path / "a", tmp_path / "b", f"{sandbox.id}:new/")
    stack.ok("cp", "-", f"{sandbox.id}:new/c", stdin=b"c")
    assert stack.ok("cp", *(f"{sandbox.id}:/root/new/{name}" for name in "abc"), "-") == "abc"
    assert "'/root/missing' does not exist" in stack.complaint(
        "cp", f"{sandbox.id}:missing", tmp_path
    )


def test_a_link_from_one_copy_leads_no_later_copy_outside(stack, sandbox, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (inside := tmp_path / "inside").mkdir()
    sandbox.run(f"mkdir /tmp/out; ln -s {outside} /tmp/out/trap")
    stack.ok("cp", f"{sandbox.id}:/tmp/out/.", inside)
    assert (inside / "trap").readlink() == outside
    sandbox.run("cd /tmp/out; rm trap; mkdir trap; touch trap/payload")
    for source in ("/tmp/out/.", "/tmp/out/trap"):
        assert "in a folder's place" in stack.complaint("cp", f"{sandbox.id}:{source}", inside)
    assert list(outside.iterdir()) == []


def test_run_takes_a_folder_and_an_env_file_as_windows_saves_it(stack, tmp_path):
    (tmp_path / ".env").write_bytes(b'\xef\xbb\xbfA=1\r\n# note\r\nexport B="two $A" # why\r\n')
    (tmp_path / "show").write_text('#!/bin/sh\necho "$A|$B"; ls /opt/.env\n')
    (tmp_path / "show").chmod(0o755)
    copies = ("--copy", f"{tmp_path}:/app", "--copy", f"{tmp_path}/.env:/opt")
    output = stack.ok("run", *copies, "--env-file", tmp_path / ".env", "--", "/app/show")
    assert output == "1|two $A\n/opt/.env\n"
