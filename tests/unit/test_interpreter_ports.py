"""The code interpreter's ports are in the range that other connections draw from."""

import runpy
import socket
import threading

import pytest

from tests.support.assets import ROOT

TEMPLATE = ROOT / "services/skerry_services/api/builds/builtin/code-interpreter-v1"
claim = runpy.run_path(TEMPLATE / "ports.py")["claim"]


@pytest.fixture
def holder():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder


def test_a_port_is_waited_for_and_then_kept_from_others(holder):
    address = holder.getsockname()
    threading.Timer(0.1, holder.close).start()
    with claim(address[1]), socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            other.connect(address)


def test_a_port_that_stays_taken_is_named(holder):
    port = holder.getsockname()[1]
    with pytest.raises(OSError, match=f"port {port}: Address already in use"):
        claim(port, patience_seconds=0)
