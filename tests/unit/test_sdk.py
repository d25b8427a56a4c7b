import inspect

import pytest

import skerry
from skerry import errors
from skerry._transport import drive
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

    class Transport:
        def stream(self, method, request):
            if request.offset == 0:
                return events(ProcessEvent(start={}), ProcessEvent(offset=0, stdout=b"abc"))
            rest = (
                ProcessEvent(offset=10, stdout=b"later"),
                ProcessEvent(offset=15, exit={"code": 1}),
            )
            return events(ProcessEvent(start={}), *(e for e in rest if e.offset >= request.offset))

        async def repeating(self, attempt, when):
            return await attempt()

    process = skerry.AsyncProcess(Transport(), "sbx", "prc", pid=1)
    with pytest.raises(errors.DataLossError, match="7 bytes"):
        drive(process.communicate())
    assert drive(process.communicate()).stdout == "later"
