"""What every call to a guest's agent shares. Every byte of an answer is treated as hostile."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from skerry import errors
from skerry_dataplane.machine import Machine
from skerry_guest.protocol import Connection, Frame, ProtocolError

# How long an agent may take to begin an answer that needs no waiting.
_ANSWER_SECONDS = 60
_FIRST_TRY_SECONDS = 3
# The reasons that an agent may give. Each module adds those of its own calls.
REFUSALS: dict[str, type[errors.SkerryError]] = {
    "USER_NOT_FOUND": errors.FailedPreconditionError,
    "GUEST_ERROR": errors.FailedPreconditionError,
}


async def tell(machine: Machine, request: Frame, *, repeatable: bool = True) -> None:
    with explaining(machine):
        async with opened(machine, request, repeatable=repeatable):
            return


@asynccontextmanager
async def opened(
    machine: Machine, request: Frame, *, patient: bool = False, repeatable: bool = True
) -> AsyncIterator[tuple[Connection, Frame]]:
    """Sends a request, and yields the connection with the first frame of the answer."""
    patience = growing_patience() if repeatable else itertools.repeat(_ANSWER_SECONDS)
    async with AsyncExitStack() as resources:

        async def connect() -> Connection:
            await resources.aclose()
            await machine.thawed.wait()
            return await resources.enter_async_context(machine.connect())

        async def ask() -> tuple[Connection, Frame]:
            connection: Connection = await retrying(_ANSWER_SECONDS)(connect)
            async with asyncio.timeout(None if patient else next(patience)):
                await connection.send(request.header, request.payload)
                return connection, await receive(connection)

        # The time for which the guest was frozen is not held against it.
        while await machine.thawed.wait():
            freezes = machine.freezes
            try:
                answer: tuple[Connection, Frame] = await retrying(
                    _ANSWER_SECONDS if repeatable else 0
                )(ask)
                break
            except OSError:
                if not repeatable or machine.freezes == freezes:
                    raise
        yield answer


async def receive(connection: Connection) -> Frame:
    frame = await connection.receive()
    if "error" in frame.header:
        reason, message = frame.header["error"], frame.header.get("message")
        if not (isinstance(reason, str) and reason in REFUSALS and isinstance(message, str)):
            raise ProtocolError("it sent an unknown error")
        raise REFUSALS[reason](errors.printable(message), reason)
    return frame


def number(frame: Frame, name: str, below: int = 2**62) -> int:
    value: Any = frame.header.get(name)
    if type(value) is not int or not 0 <= value < below:
        raise ProtocolError(f"its {name} is not a valid number")
    return value


def growing_patience() -> Iterator[float]:
    """Seconds for each try.

    Just after a snapshot, a guest on Firecracker can accept a connection and drop it without a
    word, so the first try is short. A busy node needs longer each time.
    """
    return (min(_FIRST_TRY_SECONDS * 2**tries, _ANSWER_SECONDS) for tries in itertools.count())


def retrying(seconds: float) -> AsyncRetrying:
    return AsyncRetrying(
        retry=retry_if_exception_type(OSError),
        wait=wait_exponential(multiplier=0.002, max=0.1),
        stop=stop_after_delay(seconds),
        reraise=True,
    )


@contextmanager
def explaining(machine: Machine) -> Iterator[None]:
    try:
        yield
    except (OSError, ProtocolError) as error:
        machine.check_alive()
        fault = f"is broken ({error})" if isinstance(error, ProtocolError) else "does not answer"
        raise errors.AbortedError(
            f"the agent in sandbox {machine.id} {fault}; try again, or delete the sandbox",
            "AGENT_FAILED",
        ) from None
