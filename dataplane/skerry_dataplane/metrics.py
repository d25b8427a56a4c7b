"""The public MetricsService, and the sampling behind it. An idle guest is never woken for that."""

import asyncio
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from skerry.errors import FailedPreconditionError, SkerryError
from skerry.v1 import metrics_pb2 as pb
from skerry.v1 import metrics_pb2_grpc
from skerry_common.calling import NOT_AWAKE
from skerry_common.interceptor import Context, ends_with_caller
from skerry_dataplane.calls import explaining, number, opened
from skerry_dataplane.machine import Machine
from skerry_dataplane.machines import Machines
from skerry_guest.protocol import Frame

INTERVAL_SECONDS = 5
SAMPLES_KEPT = 720
# Of one processor.
_BUSY_SHARE = 0.05
_FROM_THE_GUEST = [name for name in pb.Sample.DESCRIPTOR.fields_by_name if name.endswith("_bytes")]


class _Reading(NamedTuple):
    """How much processor time a VMM had used, and when, by the clock that counts from boot."""

    cpu_seconds: float
    time: float

    def share_since(self, earlier: "_Reading") -> float:
        return (self.cpu_seconds - earlier.cpu_seconds) / max(self.time - earlier.time, 0.01)


class _History:
    def __init__(self) -> None:
        # The last two, so that a sample on request covers more than an instant.
        self.readings: deque[_Reading] = deque(maxlen=2)
        # Serialised, as a message takes ten times the memory.
        self.samples: deque[bytes] = deque(maxlen=SAMPLES_KEPT)


class Metrics(metrics_pb2_grpc.MetricsServiceServicer):
    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._histories: dict[Machine, _History] = {}

    def register(self, server: grpc.aio.Server) -> None:
        metrics_pb2_grpc.add_MetricsServiceServicer_to_server(self, server)

    @ends_with_caller
    async def GetSandboxMetrics(
        self, request: pb.GetSandboxMetricsRequest, context: Context
    ) -> pb.SandboxMetrics:
        machine = self._machines.get(request.sandbox)
        if machine.activity.is_paused:
            raise FailedPreconditionError(f"sandbox {machine.id} is paused", NOT_AWAKE)
        history = self._histories.setdefault(machine, _History())
        with explaining(machine):
            start, now = _read(machine)
            fresh = await _sample(machine, now.share_since(next(iter(history.readings), start)))
        samples = [*map(pb.Sample.FromString, history.samples), fresh]
        # What has been shown is shown again, unless that would crowd out the rest.
        if len(samples) == 1 or fresh.time.seconds - samples[-2].time.seconds >= INTERVAL_SECONDS:
            history.samples.append(fresh.SerializeToString())
        first = request.start_time.seconds
        last = request.end_time.seconds if request.HasField("end_time") else fresh.time.seconds
        return pb.SandboxMetrics(samples=[s for s in samples if first <= s.time.seconds <= last])

    async def keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            running = map(self._machines.get, self._machines.running())
            self._histories = {each: self._histories.get(each) or _History() for each in running}
            awake = [each for each in self._histories if each.thawed.is_set() and not each.is_slot]
            await asyncio.gather(*map(self._sample_if_busy, awake))

    async def _sample_if_busy(self, machine: Machine) -> None:
        history = self._histories[machine]
        with suppress(SkerryError, OSError):
            history.readings.append(now := _read(machine)[1])
            if (share := now.share_since(history.readings[0])) >= _BUSY_SHARE:
                async with asyncio.timeout(INTERVAL_SECONDS):
                    history.samples.append((await _sample(machine, share)).SerializeToString())


def _read(machine: Machine) -> tuple[_Reading, _Reading]:
    """As its VMM began, and now."""
    fields = Path(f"/proc/{machine.pid}/stat").read_text().rpartition(")")[2].split()
    user, system, start = (int(fields[n]) / os.sysconf("SC_CLK_TCK") for n in (11, 12, 19))
    return _Reading(0, start), _Reading(user + system, time.clock_gettime(time.CLOCK_BOOTTIME))


async def _sample(machine: Machine, cpu_share: float) -> pb.Sample:
    vcpus = machine.shape.vcpus
    sample = pb.Sample(vcpus=vcpus, cpu_percent=round(min(100 * cpu_share / vcpus, 100), 2))
    sample.time.GetCurrentTime()
    with explaining(machine):
        async with opened(machine, Frame({"call": "usage"})) as (_, reply):
            for name in _FROM_THE_GUEST:
                setattr(sample, name, number(reply, name))
    return sample
