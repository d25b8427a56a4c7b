"""The node's other services, as the vm and template services drive them."""

from functools import partial

from skerry.internal.v1 import (
    dataplane_pb2,
    dataplane_pb2_grpc,
    gateway_pb2_grpc,
    network_pb2,
    network_pb2_grpc,
    volume_pb2,
    volume_pb2_grpc,
)
from skerry_common import telemetry
from skerry_common.calling import call, dial
from skerry_common.layout import Layout
from skerry_common.tasks import all_settled

call_network = partial(call, peer="the node's network service")
call_volume = partial(call, peer="the node's volume service")
call_dataplane = partial(call, peer="the node's data plane")
call_gateway = partial(call, peer="the node's gateway")


class Workers:
    def __init__(self, layout: Layout) -> None:
        self.network = network_pb2_grpc.NetworkServiceStub(dial(layout.address("network")))
        self.volume = volume_pb2_grpc.VolumeServiceStub(dial(layout.address("volume")))
        self.dataplane = dataplane_pb2_grpc.DataplaneServiceStub(dial(layout.address("dataplane")))
        self.gateway = gateway_pb2_grpc.GatewayServiceStub(dial(layout.address("gateway")))

    async def provision(self, disk: volume_pb2.CloneDiskRequest) -> None:
        """Gives a machine what it needs before its VMM starts: a namespace and a disk."""

        async def create_namespace() -> None:
            with telemetry.span("network"):
                request = network_pb2.CreateNamespaceRequest(machine_id=disk.machine_id)
                await call_network(self.network.CreateNamespace, request)

        async def clone_disk() -> None:
            with telemetry.span("disk"):
                await call_volume(self.volume.CloneDisk, disk)

        await all_settled(create_namespace(), clone_disk())

    async def release(self, machine_id: str, *, keep_disk: bool = False, cause: str = "") -> None:
        """Removes whatever the machine has. Each part is tried even if another fails."""
        machine = dataplane_pb2.DeleteMachineRequest(machine_id=machine_id, cause=cause)
        namespace = network_pb2.DeleteNamespaceRequest(machine_id=machine_id)
        disk = volume_pb2.DeleteDiskRequest(machine_id=machine_id)
        await all_settled(
            call_dataplane(self.dataplane.DeleteMachine, machine),
            call_network(self.network.DeleteNamespace, namespace),
            *([] if keep_disk else [call_volume(self.volume.DeleteDisk, disk)]),
        )
