from functools import partial

from skerry.internal.v1 import credential_pb2_grpc as grpc_pb
from skerry_common import serving, tls
from skerry_services.credential import servicer
from skerry_services.credential.keyring import Keyring
from skerry_services.credential.leases import Leases
from skerry_services.credential.log import Log
from skerry_services.credential.vault import Vault
from skerry_store.database import open_database


async def main(service: serving.Service) -> None:
    settings, state = service.settings, service.layout.state("credential")
    database = await service.resources.enter_async_context(
        open_database(settings.database_url or "")
    )
    vault = await Vault.open(database, Keyring(state / "master-key.json"))
    log = Log(database, settings.audit_retention_days, settings.audit_max_records)
    serving_gateways = partial(servicer.LeaseServicer, vault, Leases(database, vault), log)

    add_leases = grpc_pb.add_LeaseServiceServicer_to_server
    local = serving_gateways(lambda context: tls.LOCAL_NODE)
    await service.listen_locally("leases", partial(add_leases, local))
    if settings.credential_listener and (identity := tls.Identity.read(state)):
        remote = partial(add_leases, serving_gateways(servicer.remote_node))
        await service.listen_on_tcp(
            settings.credential_listener, remote, servicer.only_gateways, identity
        )
    add_credential = grpc_pb.add_CredentialServiceServicer_to_server
    await service.listen_locally(
        "credential", partial(add_credential, servicer.CredentialServicer(vault))
    )
    await service.ready()
    await log.keep_swept()


serving.run("credential", main)
