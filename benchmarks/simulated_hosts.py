"""Hosts that enrol, join and answer as nodes do, each on its own TLS connection, and run nothing.

python -m benchmarks.simulated_hosts COUNT < JOIN_TOKEN
"""

import asyncio
import random
import resource
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from skerry import limits
from skerry.internal.v1 import controller_pb2 as pb
from skerry.internal.v1.common_pb2 import Shape, Template
from skerry.internal.v1.controller_pb2_grpc import NodeStreamServiceStub
from skerry.internal.v1.enrolment_pb2 import EnrolRequest, IssueCertificateRequest
from skerry.internal.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from skerry.v1.node_pb2 import Node
from skerry.v1.trace_pb2 import Span, Trace
from skerry_common import certificates, ids, tls
from skerry_common.calling import dial_once
from skerry_services.vm.link import HEARTBEAT_SECONDS
from skerry_services.vm.pools import STANDING_SLOTS

POOLED = pb.SlotKind(
    template=limits.DEFAULT_TEMPLATE,
    shape=Shape(vcpus=limits.DEFAULT_VCPUS, memory_mib=limits.DEFAULT_MEMORY_MIB),
    disk_mib=limits.DEFAULT_DISK_MIB,
)
# Each has its fingerprint, processors and GiB of memory.
MACHINES = (("simulated a", 32, 128), ("simulated b", 64, 256), ("simulated c", 96, 384))
# Of the heartbeats, the share with which a host also reports another load.
_RESTLESSNESS = 0.2
# As many as a real node returns with a claim.
_SPANS = 7
_JOINS_AT_ONCE = 16


def describe(number: int) -> pb.Hello:
    """The same for the same number. As in a real fleet, no two have quite the same sizes."""
    chance, (fingerprint, vcpus, memory_gib) = random.Random(number), MACHINES[number % 3]
    return pb.Hello(
        node=Node(
            name=f"simulated-{number}",
            vmm="simulated",
            vcpus=vcpus,
            memory_mib=(memory_gib << 10) - chance.randrange(4096),
            disk_mib=2_000_000 - chance.randrange(100_000),
            templates=[POOLED.template],
        ),
        # Nothing dials it, as no command is run.
        dataplane_address="127.0.0.1:1",
        templates=[Template(name=POOLED.template, disk_mib=1024)],
        fingerprint=fingerprint,
        slots=[_new_slot() for _ in range(STANDING_SLOTS)],
        load=_some_load(chance),
    )


class Host:
    """It does at once whatever it is told, and replaces each slot that is claimed."""

    def __init__(self, hello: pb.Hello) -> None:
        self._hello = hello
        self._slots = {slot.id for slot in hello.slots}
        self._outbox: asyncio.Queue[pb.JoinRequest] = asyncio.Queue()
        self.pruned: list[str] = []

    def report(self, load: pb.Load) -> None:
        self._outbox.put_nowait(pb.JoinRequest(load=load))

    @asynccontextmanager
    async def joined(self, token: tls.Identity) -> AsyncIterator[asyncio.Future[object]]:
        """Yields what fails if its stream ends."""
        own = await _enrol(token, self._hello.node.name)
        async with dial_once(own.controller, own, tls.CONTROLLER) as channel:
            stream = NodeStreamServiceStub(channel).Join()
            await stream.write(pb.JoinRequest(hello=self._hello))
            await stream.read()

            async def send() -> None:
                while True:
                    await stream.write(await self._outbox.get())

            async def listen() -> None:
                while isinstance(message := await stream.read(), pb.JoinResponse):
                    if not message.command.HasField("lease"):
                        self._obey(message.command)
                raise ConnectionError(f"the controller dropped {self._hello.node.name}")

            tasks = [asyncio.create_task(each) for each in (send(), listen(), self._beat())]
            try:
                yield asyncio.ensure_future(asyncio.wait(tasks, return_when="FIRST_EXCEPTION"))
            finally:
                for task in tasks:
                    task.cancel()

    async def fidget(self) -> None:
        chance = random.Random(self._hello.node.name)
        while True:
            await asyncio.sleep(chance.expovariate(_RESTLESSNESS / HEARTBEAT_SECONDS))
            self.report(_some_load(chance))

    async def _beat(self) -> None:
        await asyncio.sleep(random.uniform(0, HEARTBEAT_SECONDS))
        while True:
            self._outbox.put_nowait(pb.JoinRequest(heartbeat=pb.Heartbeat(time=time.monotonic())))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _obey(self, command: pb.Command) -> None:
        self.pruned += command.prune.snapshot_ids
        if (id := command.start.sandbox_id or command.discard.slot_id) in self._slots:
            slot = _new_slot()
            self._slots ^= {id, slot.id}
            self._outbox.put_nowait(pb.JoinRequest(slot_gone=id))
            self._outbox.put_nowait(pb.JoinRequest(slot_ready=slot))
        span = Span(span_id="0" * 16, parent_span_id="0" * 16, name="simulated", service="vm")
        for stamp in (span.start_time, span.end_time):
            stamp.FromNanoseconds(time.time_ns())
        result = pb.CommandResult(sequence=command.sequence, trace=Trace(spans=[span] * _SPANS))
        self._outbox.put_nowait(pb.JoinRequest(result=result))


async def _enrol(token: tls.Identity, name: str) -> tls.Identity:
    node_key, gateway_key, key = (certificates.new_key() for _ in range(3))
    async with dial_once(token.credential, token, tls.CREDENTIAL) as channel:
        enrolled = await EnrolmentServiceStub(channel).Enrol(
            EnrolRequest(
                node=name,
                node_public_key=certificates.public_pem(node_key),
                gateway_public_key=certificates.public_pem(gateway_key),
            )
        )
    own = replace(
        token, certificate=enrolled.node_certificate, key=certificates.private_pem(node_key)
    )
    async with dial_once(own.credential, own, tls.CREDENTIAL) as channel:
        request = IssueCertificateRequest(public_key=certificates.public_pem(key))
        issued = await EnrolmentServiceStub(channel).IssueCertificate(request)
    return replace(own, certificate=issued.pem, key=certificates.private_pem(key))


def _new_slot() -> pb.Slot:
    return pb.Slot(id=ids.new(ids.SANDBOX_PREFIX), kind=POOLED, is_warm=True)


def _some_load(chance: random.Random) -> pb.Load:
    return pb.Load(cpu_percent=chance.randrange(100), free_disk_mib=1_000_000)


async def main(count: int, token: tls.Identity) -> None:
    """Prints a line when all have joined, and ends if one is dropped."""
    lanes, arrived = asyncio.Semaphore(_JOINS_AT_ONCE), set[Host]()

    async def live(host: Host) -> None:
        await lanes.acquire()
        async with host.joined(token) as ended:
            lanes.release()
            arrived.add(host)
            if len(arrived) == count:
                print("joined", flush=True)
            group.create_task(host.fidget())
            await ended
            raise ConnectionError("a simulated host's stream has ended")

    async with asyncio.TaskGroup() as group:
        for number in range(count):
            group.create_task(live(Host(describe(number))))


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(main(int(sys.argv[1]), tls.Identity.parse(input(), "the input")))
