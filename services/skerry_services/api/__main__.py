from functools import partial

import grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from skerry._services import SERVICES
from skerry.internal.v1.controller_pb2_grpc import ControllerServiceStub
from skerry.internal.v1.credential_pb2_grpc import CredentialServiceStub
from skerry.v1 import (
    audit_pb2_grpc,
    checkpoint_pb2_grpc,
    sandbox_pb2_grpc,
    secret_pb2_grpc,
)
from skerry_common import serving, tls
from skerry_common.calling import dial
from skerry_services.api import (
    access_servicer,
    builds,
    event_servicer,
    http,
    node_servicer,
    preview_servicer,
    previews,
    template_servicer,
    volume_servicer,
)
from skerry_services.api.audit_servicer import AuditServicer
from skerry_services.api.auth import authenticate
from skerry_services.api.checkpoint_servicer import CheckpointServicer
from skerry_services.api.intents import Intents
from skerry_services.api.parts import Parts
from skerry_services.api.relay import Relay
from skerry_services.api.secret_servicer import SecretServicer
from skerry_services.api.servicer import SandboxServicer
from skerry_services.api.tokens import TokenKey
from skerry_store.database import open_database

SERVICE_NAMES = [*(service.full_name for service in SERVICES), HEALTH]
_SERVED_BY_NODES = ("ProcessService", "FileService", "PortService", "MetricsService")


def register(parts: Parts, server: grpc.aio.Server) -> None:
    database, intents = parts.database, parts.intents
    sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(SandboxServicer(parts), server)
    checkpoints = CheckpointServicer(database, intents)
    checkpoint_pb2_grpc.add_CheckpointServiceServicer_to_server(checkpoints, server)
    secrets = SecretServicer(database, intents, parts.credential)
    secret_pb2_grpc.add_SecretServiceServicer_to_server(secrets, server)
    audit_pb2_grpc.add_AuditServiceServicer_to_server(AuditServicer(database), server)
    for module in (
        template_servicer,
        volume_servicer,
        preview_servicer,
        event_servicer,
        access_servicer,
        node_servicer,
    ):
        module.register(parts, server)
    server.add_generic_rpc_handlers(
        [parts.relay.handler(service) for service in SERVICES if service.name in _SERVED_BY_NODES]
    )
    reflection.enable_server_reflection([*SERVICE_NAMES, reflection.SERVICE_NAME], server)


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    database = await service.resources.enter_async_context(
        open_database(settings.database_url or "")
    )
    intents = Intents(database, ControllerServiceStub(dial(layout.address("controller"))))
    credential = CredentialServiceStub(dial(layout.address("credential")))
    relay = Relay(database, intents, tls.Identity.read(layout.state("api")))
    parts = Parts(service, database, intents, relay, TokenKey(credential), credential)

    await service.listen_on_tcp(
        settings.api_listen,
        partial(register, parts),
        partial(authenticate, database, parts.token_key),
    )
    for module in (http, previews, builds):
        await module.start(parts)
    await service.listen_locally("api")
    for name in SERVICE_NAMES:
        await service.health.set(name, HealthCheckResponse.SERVING)
    await service.ready()


serving.run("api", main)
