"""Before a node stops, what it runs is suspended."""

from skerry.internal.v1 import controller_pb2, controller_pb2_grpc
from skerry_common import ids, renewal
from skerry_common.calling import call, dial_controller
from skerry_common.layout import Layout
from skerry_dataplane import cgroup
from skerry_services.vm import manifests


def running_sandboxes(layout: Layout) -> int:
    return sum(
        ids.has_form(ids.SANDBOX_PREFIX, id) and not manifests.is_expendable(layout, id)
        for id in cgroup.machine_ids(layout.stack_name)
    )


async def suspend_all(layout: Layout) -> None:
    if running_sandboxes(layout):
        await leave(layout)


async def leave(layout: Layout) -> None:
    async with dial_controller(layout, renewal.last(layout, "vm")) as channel:
        stub = controller_pb2_grpc.NodeStreamServiceStub(channel)
        request = controller_pb2.LeaveRequest()
        await call(stub.Leave, request, peer="the controller", timeout_seconds=None)
