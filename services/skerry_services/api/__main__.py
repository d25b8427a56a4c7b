from functools import partial

import grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from skerry._services import SERVICES
from skerry.internal.v1.controller_pb2_grpc import ControllerServiceStub
from skerry.internal.v1.credential_pb2_grpc import CredentialServiceStub
from skerry_common import public_tls, renewal, serving
from skerry_common.calling import dial_controller, dial_credential
from skerry_services.api import (
    access_servicer,
    audit_servicer,
    builds,
    checkpoint_servicer,
    cluster_servicer,
    event_servicer,
    http,
    key_servicer,
    node_servicer,
    open_calls,
    organisation_servicer,
    preview_servicer,
    previews,
    project_servicer,
    sandbox_servicer,
    secret_servicer,
    template_servicer,
    usage_servicer,
    volume_servicer,
)
from skerry_services.api.auth import authenticate
from skerry_services.api.controller import Controller
from skerry_services.api.intents import Intents
from skerry_services.api.parts import Parts
from skerry_services.api.relay import Relay
from skerry_services.api.tokens import TokenKey
from skerry_store import keys
from skerry_store.database import open_database

SERVICE_NAMES = [*(service.full_name for service in SERVICES), HEALTH]
_SERVED_BY_NODES = ("ProcessService", "FileService", "PortService", "MetricsService")


def register(parts: Parts, server: grpc.aio.Server) -> None:
    for module in (
        sandbox_servicer,
        checkpoint_servicer,
        secret_servicer,
        audit_servicer,
        template_servicer,
        volume_servicer,
        preview_servicer,
        event_servicer,
        access_servicer,
        cluster_servicer,
        node_servicer,
        organisation_servicer,
        project_servicer,
        key_servicer,
        usage_servicer,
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
    if settings.cluster_secrets:
        await keys.register(database, keys.read_first(settings.cluster_secrets))
    own, public = await renewal.for_control(service), public_tls.Files.of(settings)
    channel = dial_controller(layout, own if settings.controller_address else None, "controller")
    controller = Controller(ControllerServiceStub(channel))
    intents = Intents(database, controller)
    credential = CredentialServiceStub(
        dial_credential(layout, own if settings.credential_address else None, "credential")
    )
    relay = Relay(database, intents, own)
    parts = Parts(service, database, controller, intents, relay, TokenKey(credential), credential)
    open_calls.attend(parts)

    parts.own_address = await service.listen_publicly(
        settings.api_listen,
        partial(register, parts),
        partial(authenticate, database, parts.token_key),
        public.watch() if public else None,
    )
    for module in (http, previews, builds):
        await module.start(parts)
    await service.listen_locally("api")
    for name in SERVICE_NAMES:
        await service.health.set(name, HealthCheckResponse.SERVING)
    await service.ready()


serving.run("api", main)
