import inspect

import pytest

import skerry
from skerry import errors
from skerry._transport import BlockingTransport, drive
from skerry.config import Connection, is_loopback
from skerry.events import AsyncEvents, Events
from skerry.v1.event_pb2 import Event
from skerry.v1.process_pb2 import ProcessEvent


def public_methods(kind):
    return {
        name: list(inspect.signature(method).parameters)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_")
    }


@pytest.mark.parametrize("name", ["Client", "Sandbox", "Process"])
def test_the_blocking_and_the_async_api_are_the_same(name):
    blocking = public_methods(getattr(skerry, name))
    assert blocking == public_methods(getattr(skerry, f"Async{name}")) != {}


def test_output_that_was_lost_is_reported_and_reading_can_go_on():
    async def events(*script):
        for event in script:
            yield event
        raise errors.UnavailableError("cut")

    class Transport(BlockingTransport):
        def stream(self, method, request, timeout=None):
            if request.offset == 0:
                return events(ProcessEvent(start={}), ProcessEvent(offset=0, stdout=b"abc"))
            rest = (
                ProcessEvent(offset=10, stdout=b"later"),
                ProcessEvent(offset=15, exit={"code": 1}),
            )
            return events(ProcessEvent(start={}), *(e for e in rest if e.offset >= request.offset))

    process = skerry.AsyncProcess(Transport(Connection("127.0.0.1", "key")), "sbx", "prc", pid=1)
    with pytest.raises(errors.DataLossError, match="7 bytes"):
        drive(process.communicate())
    assert drive(process.communicate()).stdout == "later"


def test_events_are_followed_across_outages_by_the_sandboxs_id():
    asked = []
    calls = [
        [],
        [Event(sequence=4, sandbox="sbx-1")],
        [Event(sequence=4, sandbox="sbx-1"), Event(sequence=5)],
        [Event(sequence=5, sandbox="sbx-1"), Event(sequence=7)],
    ]

    class Transport(BlockingTransport):
        async def stream(self, method, request, timeout=None):
            asked.append((request.sandbox, request.after))
            for event in calls.pop(0):
                yield event
            raise errors.UnavailableError("cut", errors.UNREACHABLE)

    events = Events(AsyncEvents(Transport(Connection("127.0.0.1", "key")))).follow(sandbox="web")
    assert [next(events).sequence for _ in range(2)] == [5, 7]
    assert asked == [("web", 0), ("web", 0), ("sbx-1", 4), ("sbx-1", 5)]


def test_only_the_machines_own_addresses_are_loopback():
    own = ["127.0.0.1:7420", "127.9.8.7:1", "localhost:7420", "[::1]:7420"]
    others = ["127.example.com:7420", "127.0.0.1.example.com:1", "localhost.example.com:1"]
    assert list(filter(is_loopback, own + others)) == own
