"""Calls to a guest's agent about the machine as a whole."""

import asyncio
import itertools
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from skerry.internal.v1.common_pb2 import ChangeMarks
from skerry_common import formats, ids
from skerry_dataplane import processes
from skerry_dataplane.calls import (
    explaining,
    growing_patience,
    number,
    opened,
    receive,
    retrying,
    tell,
)
from skerry_dataplane.machine import Machine
from skerry_guest import wiring
from skerry_guest.protocol import Connection, Frame, Header

# A guest's clock is behind by as long as the time took to reach it.
_MAX_CLOCK_LAG_SECONDS = 0.5
_CLOCK_TRIES = 3
_FIRST_PROD_SECONDS = 0.05


async def wake(
    machine: Machine,
    env: Mapping[str, str] | None,
    grow_to_bytes: int = 0,
    *,
    has_moved: bool = False,
    is_warm: bool = False,
) -> None:
    """Gives the guest its hostname, entropy, environment, disk size and clock.

    It is repeated until answered, since the first connection after a restore is often cut. The
    caller sets the deadline. A guest that `has_moved` had connections in another namespace. One
    that `is_warm` has so little to do that its clock need not wait for the rest.
    """
    header: Header = {
        "call": "wake",
        "hostname": machine.id,
        "env": None if env is None else dict(env),
        "has_moved": has_moved,
        "grow_to_bytes": grow_to_bytes,
    }

    patience = growing_patience()

    async def attempt() -> float:
        """Returns the most seconds by which the guest's clock can be behind."""
        async with machine.connect() as connection, asyncio.timeout(next(patience)):
            await connection.send(header, os.urandom(64))
            if is_warm:
                sent = await _send_time(connection)
                _check_version(machine, await receive(connection))
            else:
                _check_version(machine, await _prod_for_answer(connection))
                sent = await _send_time(connection)
            await receive(connection)
            return time.monotonic() - sent

    with explaining(machine):
        for _ in range(_CLOCK_TRIES):
            if await retrying(float("inf"))(attempt) <= _MAX_CLOCK_LAG_SECONDS:
                return
            header |= {"env": None, "has_moved": False, "grow_to_bytes": 0}


def _check_version(machine: Machine, answer: Frame) -> None:
    version = number(answer, "version")
    formats.AGENT_PROTOCOL.check(version, f"the agent in sandbox {machine.id}", "its node")


async def _send_time(connection: Connection) -> float:
    sent = time.monotonic()
    await connection.send({"time_ns": time.time_ns()})
    return sent


async def _prod_for_answer(connection: Connection) -> Frame:
    """A guest that has dropped a connection without a word refuses the next bytes on it."""

    async def prod() -> None:
        with suppress(ConnectionError):
            for prods in itertools.count():
                await asyncio.sleep(_FIRST_PROD_SECONDS * 2**prods)
                await connection.send({})

    prodding = asyncio.create_task(prod())
    try:
        return await receive(connection)
    finally:
        prodding.cancel()


async def trust(machine: Machine, authority: str) -> None:
    await tell(machine, Frame({"call": "trust"}, authority.encode()))


async def set_env(machine: Machine, env: Mapping[str, str]) -> None:
    await tell(machine, Frame({"call": "env", "env": dict(env)}))


async def flush(machine: Machine) -> ChangeMarks:
    """The caller sets the deadline."""
    with explaining(machine):
        async with opened(machine, Frame({"call": "flush"})) as (_, reply):
            return ChangeMarks(cpu=number(reply, "cpu"), disk=number(reply, "disk"))


async def idle_seconds(machine: Machine) -> int:
    """Since the guest last had any process."""
    with explaining(machine):
        async with opened(machine, Frame({"call": "idle"})) as (_, reply):
            return number(reply, "seconds")


async def free_mib(machine: Machine) -> int:
    with explaining(machine):
        async with opened(machine, Frame({"call": "memory"})) as (_, reply):
            return number(reply, "free_mib", below=machine.shape.memory_mib)


async def settle(machine: Machine) -> None:
    """Before a base snapshot: reads in what a first command needs, and writes out dirty pages.

    Whatever is left undone here is done again by every sandbox restored from the snapshot.
    """
    await run_unlisted(machine, f"{wiring.BUSYBOX} sync")


async def run_unlisted(machine: Machine, shell: str) -> None:
    """For Skerry's own commands, which a sandbox's owner has no use for among its processes."""
    async for _ in processes.run(machine, ids.new("prc"), {"shell": shell, "unlisted": True}):
        pass
