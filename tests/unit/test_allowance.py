import asyncio
from types import SimpleNamespace

import pytest

from skerry_dataplane import allowance
from skerry_guest.protocol import ProtocolError

HOUR = 3600


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(allowance, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def machine():
    machine = SimpleNamespace(freezes=0, thawed=asyncio.Event())
    machine.thawed.set()
    return machine


def test_short_waits_add_up_to_the_timeout_and_its_grace(clock, machine):
    left = allowance.Allowance(machine, 10)
    for _ in range(10 + allowance.GRACE_SECONDS):
        clock.now += 1
        left.spend()
    clock.now += 1
    with pytest.raises(ProtocolError, match="at its timeout"):
        left.spend()


def test_a_slow_reader_and_a_freeze_are_not_held_against_the_guest(clock, machine):
    left = allowance.Allowance(machine, 10)
    clock.now += HOUR
    left.skip()
    left.spend()

    machine.freezes += 1
    machine.thawed.clear()
    clock.now += HOUR
    left.spend()
    # This wait begins in the same freeze.
    clock.now += HOUR
    machine.thawed.set()
    left.spend()

    clock.now += HOUR
    with pytest.raises(ProtocolError):
        left.spend()
