"""Calls to a guest's agent about the machine as a whole."""

import asyncio
import os
import time
from collections.abc import Mapping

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
from skerry_guest.protocol import Frame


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
    header = {
        "call": "wake",
        "hostname": machine.id,
        "env": None if env is None else dict(env),
        "has_moved": has_moved,
        "grow_to_bytes": grow_to_bytes,
    }

    patience = growing_patience()

    async def attempt() -> None:
        async with machine.connect() as connection, asyncio.timeout(next(patience)):
            await connection.send(header, os.urandom(64))
            if is_warm:
                await connection.send({"time_ns": time.time_ns()})
            version = number(await receive(connection), "version")
            formats.AGENT_PROTOCOL.check(version, f"the agent in sandbox {machine.id}", "its node")
            if not is_warm:
                await connection.send({"time_ns": time.time_ns()})
            await receive(connection)

    with explaining(machine):
        await retrying(float("inf"))(attempt)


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
