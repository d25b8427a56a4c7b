import pytest

from skerry.cli.options import parse_duration, parse_pairs, parse_size
from skerry.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("text", "mib"),
    [("512", 512), ("512M", 512), ("2g", 2048), (" 2 GiB", 2048), ("1.5GB", 1536), ("1T", 1 << 20)],
)
def test_sizes(text, mib):
    assert parse_size("--memory", text) == mib


@pytest.mark.parametrize("text", ["", "0", "-1", "2GG", "1,5G", "G", "9999T", "1e3"])
def test_bad_sizes(text):
    with pytest.raises(InvalidArgumentError, match="--memory"):
        parse_size("--memory", text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), (".5", 0.5), ("250ms", 0.25), ("1h 30M", 5400), ("2d", 172_800)],
)
def test_durations(text, seconds):
    assert parse_duration("--timeout", text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "s", "5 minutes", "inf", "1" * 5000 + "x"])
def test_bad_durations(text):
    with pytest.raises(InvalidArgumentError, match="--timeout"):
        parse_duration("--timeout", text)


def test_a_value_may_be_empty_or_hold_an_equals_sign():
    assert parse_pairs("--env", ["A=", "B=x=y", "A=last"]) == {"A": "last", "B": "x=y"}
