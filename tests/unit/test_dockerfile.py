"""Dockerfiles, as people write and save them."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry import _archives, templates
from skerry.errors import FailedPreconditionError, InvalidArgumentError
from skerry_services.api.builds import images, limits, words
from skerry_services.api.builds.dockerfile import Mount, parse

PLAIN = "FROM base\nENV A=1 B=2\nRUN make &&  make install\n"


def meaning(text):
    return [(each.keyword, each.words) for each in parse(text).steps]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        f"\ufeff{PLAIN}".strip(),
        "# syntax=any\n\n  from base as app\n\tenv\tA=1 B=2 \nrun make && make install",
        "FROM base\nENV A=1 \\ \r\n  # why \\\r\n\r\n B=2\nRUN make && \\\n make ins\\\ntall \\",
        "# Escape = `\nFROM base\nENV A=1 `\n B=2\nRUN make && make install",
    ],
)
def test_the_way_it_was_saved_changes_nothing(text):
    assert meaning(text) == meaning(PLAIN)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ENV NAME some  value", ["NAME=some  value"]),
        ('ENV A="b c" D=e\\ f G=${H:-i j}', ['A="b c"', "D=e\\ f", "G=${H:-i j}"]),
        ('COPY --link --chown=a:b ["a b", "/c d/"]', ["a b", "/c d/"]),
        ("WORKDIR /my app", ["/my app"]),
        ('HEALTHCHECK --interval=5s cmd ["true"]', ["true"]),
        ("HEALTHCHECK NONE", []),
    ],
)
def test_arguments(line, expected):
    assert parse(f"FROM base\n{line}").steps[0].words == expected


def test_every_mount_is_kept():
    line = "RUN --mount=target=$A/b,type=cache,uid=7,sharing=locked --mount=type=tmpfs,dst=c make"
    (run,) = parse(f"FROM base\n{line}").steps
    assert (run.mounts, run.words) == ([Mount("$A/b", "7:0"), Mount("c", "")], ["make"])


@pytest.mark.parametrize(
    ("text", "is_needed"),
    [
        ("FROM alpine\nRUN apk add git # and copy", False),
        ("FROM alpine\n# Add git\nRUN apk \\ \r\n# why\r\n\r\n  add git", False),
        ("FROM base\r\tcopy a b", True),
        ("\ufeffADD\\\n a b", True),
        ("FROM base\n# a comment does not go on \\\nCOPY a b", True),
        ("# escape=`\nFROM base\nRUN echo \\\nCOPY a b", True),
    ],
)
def test_the_context_is_uploaded_only_for_a_copy_or_an_add(tmp_path, text, is_needed):
    assert templates._recipe(text, tmp_path, has_image=False)[1] == (
        tmp_path if is_needed else None
    )


def test_a_here_document_keeps_its_comments_and_backslashes():
    run, copy, shift = parse(
        "FROM base\nRUN <<A cat\n# one \\\n\nA\nCOPY <<-'B' /b\n\ttwo\n\tB\nRUN echo a<<b '<<C'"
    ).steps
    assert (run.heredocs["<<A"].text, run.heredocs["<<A"].expands) == ("# one \\\n\n", True)
    assert (copy.heredocs["<<-'B'"].text, copy.heredocs["<<-'B'"].expands) == ("two\n", False)
    assert (shift.line, shift.heredocs) == (9, {})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ONBUILD RUN true", "'ONBUILD' is not a supported instruction"),
        ("WORKDIRR /", "did you mean WORKDIR"),
        ("FROM other", "another stage"),
        ("COPY --from=builder a b", "one stage"),
        ("RUN --mount=type=secret,id=a true", "give the build a secret"),
        ("RUN --mount=type=cache,from=other,target=/a true", "an empty cache"),
        ("RUN --mount=type=cache true", "add target=PATH"),
        ("RUN " + "--mount=type=tmpfs,dst=a " * 257 + "true", "257 mounts"),
        ("RUN --network=host true", "does not support '--network'"),
        ("COPY --chmod=+x a b", "a mode like 755"),
        ("COPY a", "a source and a destination"),
        ("ENV A=b # why", "its own line"),
        ("ENV A = b", "no space around"),
        ('ENV A="b', 'lacks a closing "'),
        ("ENV A=${B%c}", "not a supported substitution"),
        ("ENV A=" + "${B:-" * 9 + "}" * 9, "nesting"),
        ("SHELL bash -c", "a JSON list"),
        ("RUN <<END\ntrue", "has no end"),
        ("RUN", "needs an argument"),
        ("RUN a\0", "NUL"),
    ],
)
def test_what_is_refused_names_its_line(line, cause):
    with pytest.raises(InvalidArgumentError, match=f"^line 5 of the Dockerfile: .*{cause}"):
        parse(f"FROM base\r\nRUN a \\\r\n b\r\n# comment\r\n{line}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "has no FROM"),
        ("RUN a\nFROM base", "line 1 .* before FROM"),
        ("FROM base" + "\nRUN a" * limits.MAX_INSTRUCTIONS, "257 instructions"),
        ("#" * (limits.MAX_DOCKERFILE_BYTES + 1), "262145 bytes"),
    ],
    ids=range(4),
)
def test_a_whole_file_is_refused(text, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        parse(text)


@given(st.lists(st.sampled_from(["ENV ", "COPY ", "RUN ", "<<A", "--", ":-", *"\\\n\"'${}[]=#A "])))
def test_any_text_is_read_or_refused(pieces):
    try:
        parse("FROM base\n" + "".join(pieces))
    except InvalidArgumentError as error:
        assert str(error).startswith("line ")  # noqa: PT017


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A/${A}b$NONE", "1/1b"),
        ("'$A' \"$A 'x' \\\" \\n\" \\$A", "$A 1 'x' \" \\n $A"),
        ("${EMPTY:-a}${EMPTY-b}${NONE-c}${A:+d}${EMPTY:+e}${EMPTY+f}", "acdf"),
        ("${NONE:-${A}}$", "1$"),
        ("$QUOTED", '"$A"'),
    ],
)
def test_variables_and_quotes(text, expected):
    assert words.expand(text, {"A": "1", "EMPTY": "", "QUOTED": '"$A"'}, "\\") == expected


def test_a_value_cannot_grow_without_bound_or_be_left_out_if_required():
    with pytest.raises(InvalidArgumentError, match="the limit is 131071"):
        words.expand("$A" * 1000, {"A": "a" * 100_000}, "\\")
    with pytest.raises(InvalidArgumentError, match="A needs a value: 'say which'"):
        words.expand("${A:?say which}", {}, "\\")


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("python:3.12", "docker.io/library/python:3.12"),
        ("docker://team/app", "docker.io/team/app:latest"),
        ("images.test:5000/a/b", "images.test:5000/a/b:latest"),
        (f"images.test/a:v1@sha256:{'0' * 64}", f"images.test/a@sha256:{'0' * 64}"),
    ],
)
def test_an_images_reference_is_read_as_docker_reads_it(reference, expected):
    assert images.qualified(reference) == expected


def test_an_images_configuration_is_not_trusted():
    assert images.settings_of(b'{"config": {"Env": ["A=b=c", "D"], "User": null}}')["env"] == {
        "A": "b=c"
    }
    with pytest.raises(InvalidArgumentError, match="NUL"):
        images.settings_of(b'{"config": {"User": "a\\u0000"}}')
    with pytest.raises(FailedPreconditionError, match="windows/amd64"):
        images.settings_of(b'{"os": "windows"}')


def test_the_table_of_limits_has_every_limit_and_no_other_number():
    page = (Path(__file__).parents[2] / "docs/templates.md").read_text()
    values = {value for name, value in vars(limits).items() if name.isupper()}
    assert set(map(int, re.findall(r"\d+", page.partition("## Limits")[2]))) == {
        *values,
        *(_archives.MAX_UPLOAD_GIB, _archives.MAX_CONTEXT_FILES),
    }
