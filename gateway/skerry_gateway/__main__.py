import asyncio
from functools import partial
from ipaddress import IPv4Network

from skerry.internal.v1.credential_pb2_grpc import LeaseServiceStub
from skerry.internal.v1.gateway_pb2_grpc import add_GatewayServiceServicer_to_server
from skerry_common import handover as handover_protocol
from skerry_common import hostnames, renewal, serving, tls
from skerry_common.calling import call, dial_credential
from skerry_common.settings import split_address
from skerry_gateway import handover
from skerry_gateway.addresses import Addresses
from skerry_gateway.certificates import Certificates
from skerry_gateway.connection import Commons
from skerry_gateway.dialer import Dialer
from skerry_gateway.fence import Fence
from skerry_gateway.leases import PEER, Leases
from skerry_gateway.resolver import Resolver
from skerry_gateway.sandbox import Sandbox
from skerry_gateway.sandboxes import Sandboxes
from skerry_gateway.servicer import GatewayServicer
from skerry_gateway.spool import Spool


def control_side(own: tls.Own | None) -> list[IPv4Network]:
    """A remote node's control side may have a public address, and is closed all the same."""
    addresses = (*own().controller, *own().credential) if own else ()
    hosts = (hostnames.as_address(split_address(address)[0]) for address in addresses)
    return [IPv4Network(host) for host in hosts if host]


async def main(service: serving.Service) -> None:
    layout, settings = service.layout, service.settings
    state = layout.state("gateway")
    own = await renewal.for_node(service)
    credential = LeaseServiceStub(dial_credential(layout, own, "leases"))
    dialer = Dialer(
        Resolver(settings.egress_resolver),
        Addresses(
            settings.egress_internal_ranges,
            closed=[*settings.egress_closed_ranges, *control_side(own)],
        ),
        settings.egress_proxy,
        settings.egress_ca_file.read_text() if settings.egress_ca_file else "",
    )
    spool = Spool(
        state / "audit",
        settings.audit_spool_mib << 20,
        partial(call, credential.AppendAudit, peer=PEER, timeout_seconds=30, patience_seconds=0),
    )
    service.resources.callback(spool.close)
    by_id: dict[str, Sandbox] = {}
    certificates = Certificates(credential, state / "intermediate.json")
    leases = Leases(credential, by_id)
    commons = Commons(dialer, certificates, leases)
    fence = Fence(layout.socket("gateway").with_name("lease"))
    sandboxes = Sandboxes(by_id, state / "sandboxes", commons, spool, fence)
    listener = handover.listen(handover_protocol.socket_path(layout))
    servicer = GatewayServicer(sandboxes, certificates, spool)
    await service.listen_locally("gateway", partial(add_GatewayServiceServicer_to_server, servicer))

    async def become_ready() -> None:
        await certificates.confirmed.wait()
        await service.ready()

    await asyncio.gather(
        become_ready(),
        handover.keep_receiving(listener, sandboxes),
        certificates.keep_renewed(),
        leases.keep_renewed(),
        spool.keep_sending(),
    )


serving.run("gateway", main)
