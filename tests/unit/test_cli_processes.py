import signal

import pytest

from skerry.cli.ports import parse_ports
from skerry.cli.processes import parse_signal
from skerry.cli.terminal import Escapes
from skerry.errors import InvalidArgumentError


@pytest.mark.parametrize(
    ("typed", "passed", "has_left"),
    [
        (b"cd ~.x\r", b"cd ~.x\r", False),
        (b"~/bin\r~~.", b"~/bin\r~.", False),
        (b"ls\r~.", b"ls\r", True),
        (b"~\r~.", b"~\r", True),
    ],
)
def test_only_a_tilde_that_begins_a_line_is_an_escape(typed, passed, has_left):
    at_once, one_by_one = Escapes(), Escapes()
    assert at_once.filter(typed) == passed
    assert b"".join(one_by_one.filter(bytes([key])) for key in typed) == passed
    assert at_once.has_left == one_by_one.has_left == has_left


def test_signals_have_the_numbers_of_linux():
    assert [parse_signal(signal.Signals(n).name) for n in range(1, 32)] == list(range(1, 32))
    assert (parse_signal("term"), parse_signal("34")) == (15, 34)
    with pytest.raises(InvalidArgumentError, match="'STAHP'"):
        parse_signal("STAHP")


def test_a_port_may_have_another_local_one():
    assert [*map(parse_ports, ("80", "8080:80", ":80"))] == [(80, 80), (8080, 80), (0, 80)]
    with pytest.raises(InvalidArgumentError, match="'80:'"):
        parse_ports("80:")
