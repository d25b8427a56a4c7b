import grpc

from skerry_services.api.parts import Parts


def register(parts: Parts, server: grpc.aio.Server) -> None:
    pass
