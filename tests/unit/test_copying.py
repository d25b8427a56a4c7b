"""What the client does with local files: saving a guest's tree, cp's arguments, and env files."""

import os
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry._tree_order import MAX_DEPTH
from skerry._unpacking import Unpacker
from skerry.cli import files as cli
from skerry.cli.env_files import MAX_ENV_FILE_BYTES, read_env_files
from skerry.errors import InvalidArgumentError
from skerry.v1 import file_pb2 as pb
from tests.support.trees import survey


def folder(path, mode=0o755):
    return pb.TreePiece(path=path, type=pb.FILE_TYPE_FOLDER, mode=mode)


def file(path, mode=0o644, continues=False):
    return pb.TreePiece(
        path=path, type=pb.FILE_TYPE_FILE, mode=mode, data=b"guest", continues=continues
    )


def link(path, target):
    return pb.TreePiece(path=path, type=pb.FILE_TYPE_SYMLINK, link_target=target)


def save(destination, *pieces):
    with closing(Unpacker(destination, follow=True)) as unpacker:
        unpacker.add(pieces)
        unpacker.finish()


# The destination lies deep enough that even a failure stays within the test's own folder.
PATHS = st.sampled_from(["", "a", "b", "a/b", "a/victim", "..", "../victim", "a/..", "a//b", "./a"])
PIECES = st.one_of(
    st.builds(folder, PATHS),
    st.builds(file, PATHS, continues=st.booleans()),
    st.builds(link, PATHS, st.sampled_from(["..", "../victim", "../new", "a"])),
)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.booleans(), st.lists(PIECES, max_size=3)), max_size=3))
def test_no_series_of_trees_changes_anything_outside_the_destination(trees):
    with TemporaryDirectory() as name:
        (home := Path(name, "1/2/3")).mkdir(parents=True)
        (home / "victim").write_text("mine")
        (home / "out").mkdir()
        (home / "out/b").hardlink_to(home / "victim")

        def outside():
            found = survey(Path(name))
            # A draft for a file at the top changes the time of the folder above.
            del found["1/2/3"]
            return {path: facts for path, facts in found.items() if "out" not in path}

        before = outside()
        for has_top, pieces in trees:
            with suppress(InvalidArgumentError, OSError):
                save(home / "out", *[folder("")] * has_top, *pieces)
        assert outside() == before


def test_an_absolute_path_or_a_link_at_the_top_is_refused(tmp_path):
    for pieces in ([folder(""), file(f"{tmp_path}/victim")], [link("", str(tmp_path))]):
        with pytest.raises(InvalidArgumentError, match="the tree's entry"):
            save(tmp_path / "out", *pieces)
    assert list(survey(tmp_path)) == ["out"]


def test_a_guest_sets_no_special_bit_and_no_mode_of_a_folder_that_was_there(tmp_path):
    tmp_path.chmod(0o700)
    save(tmp_path, folder("", 0o777), file("shell", 0o6755))
    assert (tmp_path.stat().st_mode & 0o7777, (tmp_path / "shell").stat().st_mode & 0o7777) == (
        0o700,
        0o755,
    )


def test_a_download_that_is_cut_keeps_the_old_file_and_leaves_no_draft(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(InvalidArgumentError, match="ended early"):
        save(tmp_path / "file", file("", continues=True))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_file_does_not_replace_a_device_or_a_link_that_the_user_named(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("elsewhere")
    before = survey(tmp_path)
    for name in before:
        with pytest.raises(OSError, match="in a file's place"):
            save(tmp_path / name, file(""))
    assert survey(tmp_path) == before


def test_nesting_has_a_limit(tmp_path):
    with pytest.raises(InvalidArgumentError, match=f"more than {MAX_DEPTH} folders deep"):
        save(tmp_path, *(folder("/".join("a" * depth)) for depth in range(MAX_DEPTH + 2)))


def test_cp_tells_which_side_is_the_sandbox():
    assert cli._sides(["a", "./b:c", "box:"]) == ("box", ["a", "./b:c"], ".", True)
    assert cli._sides(["box:/a:b", "box:c", "-"]) == ("box", ["/a:b", "c"], "-", False)
    for paths in (["a", "b"], ["box:a"], ["box:a", "box:b"], ["x:a", "y:b", "."], ["", "box:"]):
        with pytest.raises(InvalidArgumentError):
            cli._sides(paths)


def test_a_copy_that_cannot_work_is_refused_before_a_sandbox_is_made(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for pair, fault in [
        (".", "give SRC:DST"),
        (".:", "give SRC:DST"),
        (f"{tmp_path}/missing:/app", "No such file"),
        (f"{tmp_path}/fifo:/app", "not a file or a folder"),
    ]:
        with pytest.raises(InvalidArgumentError, match=fault):
            cli.plan_copies([pair])


ENV_FILE = """\
PLAIN=a b  # a comment

# another
export  SPACED = $HOME ${HOME}
URL=https://example.test/#top?a=b
SINGLE='say "hi" # here'
KEY="first
second\\nthird"
EMPTY=
PASSED_ON
PLAIN=again é"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_an_env_file_is_read_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("PASSED_ON", "from here")
    (tmp_path / "env").write_text(ENV_FILE, encoding, newline=newline)
    assert read_env_files([str(tmp_path / "env")]) == {
        "PLAIN": "again é",
        "SPACED": "$HOME ${HOME}",
        "URL": "https://example.test/#top?a=b",
        "SINGLE": 'say "hi" # here',
        "KEY": "first\nsecond\nthird",
        "EMPTY": "",
        "PASSED_ON": "from here",
    }


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b'A=1\n\n\nB="hunter2', "line 4 of .* is not NAME=VALUE"),
        (b"A: hunter2", "line 1 of .* is not NAME=VALUE"),
        (b"A=1\nhunter2", "line 2 of .* has no '='"),
        ("A=1\n\ufeffB=hunter2".encode(), "line 2 of .* is not NAME=VALUE"),
        ("A=hunter2".encode("utf-16"), "not UTF-8"),
        ("A=hunter2".encode("utf-16-le"), "NUL"),
        pytest.param(b"#" * (MAX_ENV_FILE_BYTES + 1), "over the limit", id="large"),
    ],
)
def test_a_bad_env_file_is_explained_without_its_values(tmp_path, content, fault):
    (tmp_path / "env").write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=fault) as caught:
        read_env_files([str(tmp_path / "env")])
    assert "hunter2" not in str(caught.value)


def test_a_tilde_that_names_no_account_is_part_of_an_env_files_name():
    with pytest.raises(InvalidArgumentError, match="No such file"):
        read_env_files(["~no-such-account.env"])
