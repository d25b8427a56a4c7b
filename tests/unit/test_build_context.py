"""A context, from the folder that the SDK packs to the files that a COPY chooses."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from skerry import _archives
from skerry._archives import Ignore
from skerry.errors import InvalidArgumentError
from skerry_services.api.builds import context, copying


def listing_of(folder, rules=""):
    return context.list_tar(io.BytesIO(b"".join(_archives.chunks(folder, Ignore(rules)))))


def packed(*members):
    return io.BytesIO(b"".join(each.tobuf(tarfile.PAX_FORMAT) for each in members) + bytes(1024))


@pytest.fixture
def folder(tmp_path):
    for name in ("a.md", "README.md", "src/b.md", "src/c.py", "vendor/lib/d.py", "vendor/keep"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.mark.parametrize(
    ("rules", "left_out"),
    [
        ("*.md", {"a.md", "README.md"}),
        ("# docs\r\n\r\n **/*.md \r\n!README*\r\n", {"a.md", "src/b.md"}),
        ("/vendor/\n!vendor/keep", {"vendor/lib/d.py"}),
        ("*\n!./src\n!**/d.py\nsrc/[^c].m?", {"a.md", "README.md", "src/b.md", "vendor/keep"}),
        ("lib\n.", set()),
    ],
)
def test_dockerignore(folder, rules, left_out):
    def files(listing):
        return {path[1:] for path, entry in listing.items() if entry.kind == "file"}

    assert files(listing_of(folder)) - files(listing_of(folder, rules)) == left_out


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.md", ["README.md", "a.md"]),
        ("../../src/./c.py", ["c.py"]),
        ("*/*.py", ["c.py"]),
        ("link/*.md", ["b.md"]),
        ("[id].ts", ["[id].ts"]),
        ("none*", []),
    ],
)
def test_a_source_chooses_files_inside_the_context(folder, pattern, expected):
    (folder / "link").symlink_to("../src")
    (folder / "[id].ts").touch()
    assert [each.name for each in copying.from_context(listing_of(folder), pattern)] == expected


def test_a_link_to_the_outside_is_a_link_and_a_pipe_is_left_out(folder):
    (folder / "link").symlink_to("/etc/passwd")
    os.mkfifo(folder / "pipe")
    listing = listing_of(folder)
    (source,) = copying.from_context(listing, "link")
    assert (source.entries[0][1].kind, "/pipe" in listing) == ("link", False)


def test_a_steps_key_follows_the_content_and_mode_of_its_own_files(folder):
    def key():
        sources = copying.from_context(listing_of(folder), "src")
        return copying.Copy(sources, "/app", False, "", None, False, "").digest()

    first = key()
    os.utime(folder / "src/c.py", (1, 1))
    (folder / "a.md").write_text("longer than it was" * 100)
    assert key() == first
    (folder / "src/c.py").chmod(0o700)
    second = key()
    (folder / "src/c.py").write_text("changed")
    assert len({first, second, key()}) == 3


def test_links_cannot_multiply_a_context(tmp_path):
    for number in range(400):
        (tmp_path / str(number)).symlink_to(".")
    with pytest.raises(InvalidArgumentError, match="the limit is 100000"):
        copying.from_context(listing_of(tmp_path), "*")


def test_a_folder_brings_what_it_holds_and_nothing_of_its_neighbours(folder):
    for name in ("src.txt", "src0"):
        (folder / name).touch()
    (source,) = copying.from_context(listing_of(folder), "src/")
    assert [path for path, _ in source.entries] == ["b.md", "c.py"]


def test_no_name_in_an_archive_leads_out_of_it():
    listing = context.list_tar(packed(tarfile.TarInfo("../../a/b"), tarfile.TarInfo("//c")))
    assert set(listing) == {"/", "/a", "/a/b", "/c"}


def test_a_hostile_or_broken_archive_is_refused():
    huge, short, device = (tarfile.TarInfo("a") for _ in range(3))
    huge.pax_headers, short.size, device.type = {"comment": "a" * 100_000}, 5000, tarfile.CHRTYPE
    for archive, cause in (
        (packed(huge), "a header is too long"),
        (packed(short), "cut short"),
        (packed(device), "no plain file"),
        (packed(tarfile.TarInfo("a/" * 3000)), "the limit is 4095"),
        (io.BytesIO(b"\x1f\x8b" * 1000), "uncompressed tar"),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            context.list_tar(archive)


def test_too_much_is_refused_before_any_of_it_is_read(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate((_archives.MAX_UPLOAD_GIB << 30) + 1)
    with pytest.raises(InvalidArgumentError, match="8 GiB"):
        next(_archives.chunks(tmp_path, Ignore()))


def test_a_download_that_fails_says_why_on_a_line_of_its_own(tmp_path):
    script = copying._DOWNLOAD.replace("/.skerry/bin/load python3", sys.executable)
    arguments = [(tmp_path / "missing").as_uri(), tmp_path / "copy"]
    result = subprocess.run(["sh", "-euc", script, "sh", *arguments], capture_output=True)
    assert result.stderr.startswith(b"the download failed: ")
