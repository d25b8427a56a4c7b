"""The public services, found from their stubs. Clients, relays and routes are derived from them."""

import importlib
import pkgutil

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from skerry import v1

SERVICES: list[ServiceDescriptor] = [
    service
    for module in pkgutil.iter_modules(v1.__path__, "skerry.v1.")
    if module.name.endswith("_pb2")
    for service in importlib.import_module(module.name).DESCRIPTOR.services_by_name.values()
]
# No two services have a method of the same name.
METHODS: dict[str, MethodDescriptor] = {
    method.name: method for service in SERVICES for method in service.methods
}


def path_of(method: MethodDescriptor) -> str:
    return f"/{method.containing_service.full_name}/{method.name}"


def kind_of(method: MethodDescriptor) -> str:
    """As gRPC names it, such as `unary_stream`."""
    sides = (method.client_streaming, method.server_streaming)
    return "_".join("stream" if streams else "unary" for streams in sides)
