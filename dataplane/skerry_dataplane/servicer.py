"""The data plane's face towards the node's other services."""

import asyncio
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from skerry.internal.v1 import dataplane_pb2 as pb
from skerry.internal.v1 import dataplane_pb2_grpc
from skerry.internal.v1.common_pb2 import Activity, ChangeMarks
from skerry_common.interceptor import Context, ends_with_caller
from skerry_dataplane import agent, freezing, warming
from skerry_dataplane.machines import Machines
from skerry_dataplane.vmm.driver import Shape


class DataplaneServicer(dataplane_pb2_grpc.DataplaneServiceServicer):
    def __init__(self, machines: Machines) -> None:
        self._machines = machines

    async def GetVmm(self, request: pb.GetVmmRequest, context: Context) -> pb.Vmm:
        driver = self._machines.driver
        return pb.Vmm(
            name=driver.name, fingerprint=driver.fingerprint, limits=driver.limits_in_snapshots
        )

    async def BootMachine(self, request: pb.BootMachineRequest, context: Context) -> Empty:
        shape = Shape(request.shape.vcpus, request.shape.memory_mib)
        await self._machines.boot(
            request.machine_id, request.guest, shape, request.authority, request.env, request.mounts
        )
        return Empty()

    async def PrepareMachine(self, request: pb.PrepareMachineRequest, context: Context) -> Empty:
        await self._machines.prepare(request.machine_id, request.snapshot_id)
        return Empty()

    async def WarmMachine(self, request: pb.WarmMachineRequest, context: Context) -> Empty:
        await self._machines.warm(request.machine_id, request.snapshot_id)
        return Empty()

    async def ClaimMachine(self, request: pb.ClaimMachineRequest, context: Context) -> Empty:
        async with self._machines.alone_with(request.machine_id) as machine:
            await warming.claim(machine, request.env)
        return Empty()

    async def RestoreMachine(self, request: pb.RestoreMachineRequest, context: Context) -> Empty:
        await self._machines.restore(
            request.machine_id, request.snapshot_id, request.env, request.mounts
        )
        return Empty()

    @ends_with_caller
    async def SetMachineEnv(self, request: pb.SetMachineEnvRequest, context: Context) -> Empty:
        machine = self._machines.get(request.machine_id)
        # A paused one is told again when it runs.
        if not machine.activity.is_paused:
            await agent.set_env(machine, request.env)
        return Empty()

    async def PauseMachine(self, request: pb.PauseMachineRequest, context: Context) -> Activity:
        only_if = request.only_if if request.HasField("only_if") else None
        async with self._machines.alone_with(request.machine_id) as machine:
            is_paused = await freezing.pause(machine, only_if)
            return Activity(idle_seconds=machine.activity.idle_seconds, is_paused=is_paused)

    async def UnpauseMachine(self, request: pb.UnpauseMachineRequest, context: Context) -> Empty:
        async with self._machines.alone_with(request.machine_id) as machine:
            await freezing.unpause(machine)
        return Empty()

    async def FlushMachine(self, request: pb.FlushMachineRequest, context: Context) -> ChangeMarks:
        async with self._machines.alone_with(request.machine_id) as machine:
            return await freezing.flush(machine)

    async def SaveMachine(
        self, request: pb.SaveMachineRequest, context: Context
    ) -> pb.SaveMachineResponse:
        return pb.SaveMachineResponse(freeze_seconds=await self._machines.save(request.machine_id))

    async def DeleteMachine(self, request: pb.DeleteMachineRequest, context: Context) -> Empty:
        await self._machines.delete(request.machine_id, request.cause)
        return Empty()

    async def WatchMachines(
        self, request: pb.WatchMachinesRequest, context: Context
    ) -> AsyncIterator[pb.WatchMachinesResponse]:
        # It holds at most one entry for each machine.
        endings: asyncio.Queue[pb.WatchMachinesResponse.Ended] = asyncio.Queue()

        def on_end(machine_id: str, reason: str) -> None:
            was_slot = self._machines.get(machine_id).is_slot
            endings.put_nowait(
                pb.WatchMachinesResponse.Ended(
                    machine_id=machine_id, reason=reason, was_slot=was_slot
                )
            )

        self._machines.end_listeners.add(on_end)
        try:
            running = pb.WatchMachinesResponse.Running(machine_ids=self._machines.running())
            yield pb.WatchMachinesResponse(running=running)
            while True:
                yield pb.WatchMachinesResponse(ended=await endings.get())
        finally:
            self._machines.end_listeners.discard(on_end)
