import grpc

from skerry_dataplane.machines import Machines


def register(machines: Machines, server: grpc.aio.Server) -> None:
    pass
