"""The path normaliser, against a family of servers that each read a path in their own way."""

import itertools
import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from skerry_common.paths import Path, normalise

pieces = st.sampled_from(
    [
        *(
            "/",
            "/",
            "/",
            "a",
            "a",
            "b",
            "A",
            ".",
            "..",
            "%2e",
            "%2E%2e",
            "%2f",
            "%5c",
            "\\",
            ";",
            ";x",
        ),
        *("%252e", "%252f", "%61", "%", "%25", "2e", "%3b", "%00", "%20"),
    ]
)
paths = st.builds(
    "{}{}".format,
    st.sampled_from(["/", "/a", "/a/", "/b/"]),
    st.lists(pieces, max_size=7).map("".join),
)
PREFIX = Path.read("/a")


def readings(path):
    """The first folder of the path, as each server finds it."""
    for decodings, backslash, parameters, case in itertools.product(
        (0, 1, 2), *[(False, True)] * 3
    ):
        seen = path
        for _ in range(decodings):
            seen = unquote(seen)
        seen = seen.replace("\\", "/") if backslash else seen
        seen = re.sub(";[^/]*", "", seen) if parameters else seen
        yield posixpath.normpath("/" + (seen.lower() if case else seen).lstrip("/")).split("/")[1]


@settings(max_examples=1500)
@given(paths)
@example("/a/%%32%65%%32%65/b")
def test_what_is_allowed_is_under_the_prefix_for_every_server_and_what_is_not_denied_for_none(text):
    path = Path.read(text)
    folders = set(readings(path.strict))
    if path.is_surely_under(PREFIX):
        assert folders == {"a"}
    if not path.may_be_under(PREFIX):
        assert "a" not in folders


@given(paths)
def test_the_normal_form_is_stable_and_has_no_dot_segment(text):
    normal = normalise(text)
    assert normalise(normal) == normal
    assert not {".", ".."} & set(normal.split("/"))


@given(st.lists(st.text("abc-_.~", min_size=1).filter(lambda part: part.strip(".")), max_size=5))
def test_an_ordinary_path_is_left_alone_and_judged_plainly(parts):
    path = Path.read("/a/" + "/".join(parts))
    assert (path.strict, path.is_surely_under(PREFIX)) == ("/a/" + "/".join(parts), True)
    assert not Path.read("/ab/" + "/".join(parts)).may_be_under(PREFIX)


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("/a/b/c/./../../g", "/a/g"),
        ("/../a/..", "/"),
        ("/a//../b/.", "/a/b/"),
        ("/%7e%2f", "/~%2F"),
    ],
)
def test_dot_segments_are_resolved_as_rfc_3986_says(text, normal):
    assert normalise(text) == normal
