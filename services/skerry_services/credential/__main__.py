from functools import partial

import grpc

from skerry.internal.v1 import credential_pb2_grpc as grpc_pb
from skerry.internal.v1.enrolment_pb2_grpc import add_EnrolmentServiceServicer_to_server
from skerry_common import serving, tls
from skerry_services.credential import admission, authority, keyring, servicer
from skerry_services.credential.enrolment import Enrolment
from skerry_services.credential.leases import Leases
from skerry_services.credential.log import Log
from skerry_services.credential.vault import Vault
from skerry_store import join_tokens
from skerry_store.database import open_database


async def main(service: serving.Service) -> None:
    settings, signer = service.settings, None
    if settings.credential_listener:
        signer = authority.Authority.read(settings.secret("credential", authority.FILE))
    database = await service.resources.enter_async_context(
        open_database(settings.database_url or "")
    )
    vault = await Vault.open(database, keyring.Keyring.of(settings))
    log = Log(database, settings.audit_retention_days, settings.audit_max_records)
    serving_gateways = partial(servicer.LeaseServicer, vault, Leases(database, vault), log)
    add_leases = grpc_pb.add_LeaseServiceServicer_to_server
    add_credential = partial(
        grpc_pb.add_CredentialServiceServicer_to_server, servicer.CredentialServicer(vault, signer)
    )

    if signer and settings.credential_listener:
        if settings.cluster_secrets:
            first = signer.first_join_token_id
            await join_tokens.insert(database, first, "", signer.end, reusable=True)
        enrolment = Enrolment(database, signer, settings.certificate_seconds)

        def add_all(server: grpc.aio.Server) -> None:
            add_credential(server)
            add_leases(serving_gateways(servicer.remote_node), server)
            add_EnrolmentServiceServicer_to_server(servicer.EnrolmentServicer(enrolment), server)

        await service.listen_on_tcp(
            settings.credential_listener,
            add_all,
            partial(admission.guard, database),
            signer.own(settings.certificate_seconds),
        )
    local = serving_gateways(lambda context: tls.LOCAL_NODE)
    await service.listen_locally("leases", partial(add_leases, local))
    await service.listen_locally("credential", add_credential)
    await service.ready()
    await log.keep_swept()


serving.run("credential", main)
