from functools import partial

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection

from skerry.internal.v1.controller_pb2_grpc import ControllerServiceStub
from skerry.internal.v1.credential_pb2_grpc import CredentialServiceStub
from skerry.v1 import (
    audit_pb2,
    audit_pb2_grpc,
    checkpoint_pb2,
    checkpoint_pb2_grpc,
    node_pb2,
    node_pb2_grpc,
    process_pb2,
    sandbox_pb2,
    sandbox_pb2_grpc,
    secret_pb2,
    secret_pb2_grpc,
)
from skerry_common import serving, tls
from skerry_common.calling import dial
from skerry_services.api.audit_servicer import AuditServicer
from skerry_services.api.auth import authenticate
from skerry_services.api.checkpoint_servicer import CheckpointServicer
from skerry_services.api.intents import Intents
from skerry_services.api.relay import Relay
from skerry_services.api.secret_servicer import SecretServicer
from skerry_services.api.servicer import NodeServicer, SandboxServicer
from skerry_store.database import open_database

SERVICE_NAMES = [
    service.full_name
    for module in (
        sandbox_pb2,
        process_pb2,
        checkpoint_pb2,
        secret_pb2,
        audit_pb2,
        node_pb2,
        health_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
]


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    database = await service.resources.enter_async_context(
        open_database(settings.database_url or "")
    )
    intents = Intents(database, ControllerServiceStub(dial(layout.address("controller"))))
    credential = CredentialServiceStub(dial(layout.address("credential")))
    relay = Relay(database, intents, tls.Identity.read(layout.state("api")))

    def register(server: grpc.aio.Server) -> None:
        sandboxes = SandboxServicer(database, intents, credential, settings.egress_profiles)
        sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(sandboxes, server)
        checkpoints = CheckpointServicer(database, intents)
        checkpoint_pb2_grpc.add_CheckpointServiceServicer_to_server(checkpoints, server)
        secrets = SecretServicer(database, intents, credential)
        secret_pb2_grpc.add_SecretServiceServicer_to_server(secrets, server)
        audit_pb2_grpc.add_AuditServiceServicer_to_server(AuditServicer(database), server)
        node_pb2_grpc.add_NodeServiceServicer_to_server(NodeServicer(database), server)
        processes = process_pb2.DESCRIPTOR.services_by_name["ProcessService"]
        server.add_generic_rpc_handlers([relay.handler(processes)])
        reflection.enable_server_reflection([*SERVICE_NAMES, reflection.SERVICE_NAME], server)

    await service.listen_on_tcp(settings.api_listen, register, partial(authenticate, database))
    await service.listen_locally("api")
    for name in SERVICE_NAMES:
        await service.health.set(name, health_pb2.HealthCheckResponse.SERVING)
    await service.ready()


serving.run("api", main)
